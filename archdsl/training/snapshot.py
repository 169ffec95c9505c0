"""A copy of a spec that depends on no file outside its own folder.

It holds the spec, every file that it uses, the library and the arguments. Reading it back runs
no Python from the folder, so a stranger's run is as safe to open as a stranger's spec.
"""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from archdsl import files
from archdsl.api import Network
from archdsl.diagnostics import Diagnostic, Source
from archdsl.elaborate.program import link
from archdsl.syntax import tree
from archdsl.syntax.errors import FALSE_BREAKS, hidden_break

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
    """What an earlier release accepted keeps the meaning that it had, with a warning."""
    sources = map(files.read_source, sorted(folder.glob("*.arch")))
    mended = [_as_it_was_read(source) for source in sources if hidden_break(source)]
    program = link(files.read_source(folder / ENTRY), mended, folder.absolute() / "lib")
    network = Network.of(program._replace(is_stored=True), {})
    for diagnostic in network.tolerated:
        _warn(diagnostic)
    return network


def _as_it_was_read(source: Source) -> Source:
    fault = hidden_break(source)
    assert fault
    _warn(fault.diagnostic()._replace(severity="warning"))
    return source._replace(text=re.sub(f"[{FALSE_BREAKS}]", " ", source.text))


def _warn(diagnostic: Diagnostic) -> None:
    reason = "the run opens as it was trained, but its spec is now an error"
    warnings.warn(f"{reason}\n{diagnostic.render()}", stacklevel=4)


def _stored_name(number: int, source: Source) -> str:
    """The number keeps apart files of one name from different folders."""
    stem = re.sub(r"\W", "_", Path(source.path or "stdin").stem)
    return f"{number}_{stem}.arch"


def _used_path(use: tree.Use) -> str:
    if use.shipped:
        return os.path.realpath(files.SPECS / f"{use.target}.arch")
    return os.path.realpath(Path(use.span.source.path or "").parent / use.target)
