"""Reading specs and writing results. A file is written whole or not at all."""

from __future__ import annotations

import errno
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from archdsl import limits
from archdsl.diagnostics import ArchError, Source, SpecError, did_you_mean

_PACKAGE = Path(__file__).parent
DATA_ROOT = (_PACKAGE / (_PACKAGE / "data_root.txt").read_text("ascii").strip()).resolve()
GRAMMARS = DATA_ROOT / "grammars"
SPECS = DATA_ROOT / "specs"
LIBRARY = SPECS / "lib"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in SPECS.glob("*.arch"))


def shipped_path(name: str) -> Path | None:
    path = SPECS / f"{name}.arch"
    return path if name.isidentifier() and os.path.isfile(path) else None


def is_model(name: str) -> bool:
    """Whether it names a model in Python: `net.py:Net`, `package.module:name` or `timm:NAME`."""
    return bool(re.fullmatch(r"(.+\.py|\w[\w.]+):[\w.-]+", name)) and not os.path.exists(name)


def python_fault(name: str) -> SpecError:
    """For a Python file or a model where a spec is expected. The file is not run."""
    source = name
    if not is_model(name):
        try:
            text = Path(name).read_text("utf-8", "replace")
        except OSError:
            text = ""
        source += ":" + ["Net", *re.findall(r"^class (\w+)\(", text, re.MULTILINE)][-1]
    rest = "" if name.startswith(("timm:", "torchvision:")) else " --input 3x224x224"
    return SpecError(
        f"`{name}` is Python, and not a spec",
        f"`archdsl import {source}{rest} -o net.arch` makes a spec of it, and `draw`, `summary` "
        "and `diff` take the same source; in Python, use `archdsl.from_torch(model, example)`",
    )


def find_spec(spec: str | os.PathLike[str]) -> Path:
    """The file that a path or the name of a shipped spec stands for. A file wins over a name."""
    name = os.fspath(spec)
    if is_model(name):
        raise python_fault(name)
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    if shipped := shipped_path(name):
        return shipped
    if os.path.isdir(name):
        raise SpecError(f"`{name}` is a folder, not a spec", "name a .arch file inside it")
    path = Path(name)
    nearby = [str(p) for p in path.parent.glob("*.arch")] if os.path.isdir(path.parent) else []
    hint = did_you_mean(name, nearby) or did_you_mean(path.stem, [*shipped_names()])
    if shipped_path(path.stem):
        hint = f"the shipped spec goes by its bare name: `{path.stem}`"
    raise SpecError(
        f"there is no file or shipped spec named `{name}`",
        hint or "`archdsl list` shows the shipped specs",
    )


def read_source(path: Path, name: str | None = None) -> Source:
    if path.suffix == ".py":
        raise python_fault(str(path))
    real = os.path.realpath(path)
    if name is None:
        shipped = path.is_absolute() and real.startswith(f"{SPECS}{os.sep}")
        name = "specs" + real.removeprefix(str(SPECS)) if shipped else str(path)
    try:
        with open(path, "rb") as stream:
            return read_stream(stream, name, real)
    except OSError as error:
        raise SpecError(f"cannot read `{name}`: {error.strerror}") from None


def read_stream(stream: BinaryIO, name: str, path: str | None = None) -> Source:
    data = stream.read(limits.FILE_BYTES + 1)
    _check_size(name, len(data))
    try:
        return text_source(data.decode("utf-8"), name, path)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(
            f"`{name}` is not UTF-8 text (byte 0x{data[error.start]:02x} on line {line})",
            "save it with the UTF-8 encoding",
        ) from None


def text_source(text: str, name: str, path: str | None = None) -> Source:
    """Text without a byte-order mark and with one kind of line end."""
    _check_size(name, len(text))
    return Source(name, io.StringIO(text.removeprefix("\ufeff"), newline=None).read(), path)


def description(source: Source) -> str:
    """The first paragraph of the comment that opens a spec."""
    words: list[str] = []
    for line in source.text.lstrip().split("\n"):
        if not line.startswith("#") or not line.strip("# "):
            break
        words += line.lstrip("#").split()
    return " ".join(words)


def _check_size(name: str, size: int) -> None:
    if size > limits.FILE_BYTES:
        raise SpecError(f"`{name}` is over the limit of {limits.FILE_BYTES // 1024} KiB for a spec")


def check_target(
    path: str | os.PathLike[str], protect: Iterable[str | os.PathLike[str]] = ()
) -> None:
    """Raises if it is plain beforehand that `write_whole` would fail."""
    if os.path.isdir(path):
        raise ArchError(f"cannot write `{path}`: {os.strerror(errno.EISDIR)}")
    if not os.path.exists(os.path.dirname(path) or "."):
        raise ArchError(f"cannot write `{path}`: {os.strerror(errno.ENOENT)}")
    if os.path.exists(path) and any(
        os.path.exists(p) and os.path.samefile(path, p) for p in protect
    ):
        raise ArchError(
            f"`{path}` is one of the files being read, so it is left as it is",
            "choose another name for the output",
        )


def write_whole(
    path: str | os.PathLike[str],
    content: str | bytes,
    protect: Iterable[str | os.PathLike[str]] = (),
) -> None:
    """Replaces the file in one step. The files in `protect`, which are being read, are refused."""
    data = content.encode("utf-8", "replace") if isinstance(content, str) else content
    try:
        check_target(path, protect)
        exists = os.path.exists(path)
        if exists and not os.path.isfile(path):  # A pipe or device cannot be replaced.
            Path(path).write_bytes(data)
            return
        target = Path(os.path.realpath(path))
        draft = target.with_name(f".{os.urandom(8).hex()}.tmp")
        try:
            with open(draft, "xb") as stream:
                if exists:
                    draft.chmod(target.stat().st_mode)
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ArchError(f"cannot write `{path}`: {error.strerror}") from None
