"""A copy of a spec that depends on no file outside its own folder.

It holds the spec, every file that it uses, the library and the arguments. Reading it back runs
no Python from the folder, so a stranger's run is as safe to open as a stranger's spec.
"""

from __future__ import annotations

import os
import re
from pathlib import Path

from archdsl import files
from archdsl.api import Network
from archdsl.diagnostics import Source
from archdsl.elaborate.program import link
from archdsl.syntax import tree

ENTRY = "network.arch"


def snapshot(network: Network) -> dict[str, str]:
    """The text of each file of the copy, by its relative path."""
    names = {source.path: _stored_name(n, source) for n, source in enumerate(network.sources, 1)}
    arguments = "".join(
        f"  {name} = {text.partition('#')[0].strip()},\n" for name, text in network.settings.items()
    )
    texts = {
        ENTRY: f"# {network.name}, with the arguments that it was trained with.\n\n"
        f'use "{names[network.sources[0].path]}"\n\n'
        f"network Trained{network.name} = {network.name}(\n{arguments})\n"
    }
    for file, _ in network.program.files:
        text = file.source.text
        for use in reversed([item for item in file.items if isinstance(item, tree.Use)]):
            line = f'use "{names[_used_path(use)]}"'
            text = text[: use.span.start] + line + text[use.span.end :]
        texts[names[file.source.path]] = text
    for path in files.LIBRARY.glob("*.arch"):
        texts[f"lib/{path.name}"] = files.read_source(path).text
    return texts


def restore(folder: Path) -> Network:
    library = folder.absolute() / "lib"
    return Network.of(link(files.read_source(folder / ENTRY), library_folder=library), {})


def _stored_name(number: int, source: Source) -> str:
    """The number keeps apart files of one name from different folders."""
    stem = re.sub(r"\W", "_", Path(source.path or "stdin").stem)
    return f"{number}_{stem}.arch"


def _used_path(use: tree.Use) -> str:
    if use.shipped:
        return os.path.realpath(files.SPECS / f"{use.target}.arch")
    return os.path.realpath(Path(use.span.source.path or "").parent / use.target)
