"""Arguments from `--set` and from Python, as expressions of the language."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from decimal import Decimal

from archdsl.diagnostics import Source, SpecError
from archdsl.files import text_source
from archdsl.syntax import tree
from archdsl.syntax.parser import parse_expression

_PREFIX = "<value of "


def as_text(name: str, value: object) -> str:
    """A Python value as spec text. A string is spec text already; a float is its decimal text."""
    if isinstance(value, str):
        return value
    if hasattr(value, "tolist") and not isinstance(value, numbers.Real):  # Arrays and tensors.
        value = value.tolist()
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list | tuple | range):
        return f"[{', '.join(as_text(name, item) for item in value)}]"
    if isinstance(value, numbers.Real | Decimal) and str(value)[-1].isdigit():
        return str(value)
    hint = 'for the shortcut `none`, pass the string "none"' if value is None else None
    raise SpecError(
        f"`{name}` must be a finite number, a boolean, a list or a string of spec text, "
        f"but is {value if isinstance(value, float) else type(value).__name__}",
        hint,
    )


def parse_settings(settings: Mapping[str, str]) -> dict[str, tree.Expression]:
    return {name: parse_expression(_source(name, text)) for name, text in settings.items()}


def is_setting(source: Source) -> bool:
    return source.path is None and source.name.startswith(_PREFIX)


def _source(name: str, text: str) -> Source:
    return text_source(text, f"{_PREFIX}{name}>")
