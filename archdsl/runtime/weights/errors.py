"""Errors whose hint names an option, as Python spells it or as a command does."""

from __future__ import annotations

import shlex
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from archdsl.diagnostics import ArchError


class Remedy(NamedTuple):
    """An option of `import_weights` that would get past an error, and when it is the right one."""

    when: str
    option: str
    value: bool | str | tuple[str, ...] | dict[str, str] = True

    def in_python(self) -> str:
        value = list(self.value) if isinstance(self.value, tuple) else self.value
        return f"{self.when}, pass `{self.option}={value!r}`"

    def in_command(self, flags: Collection[str]) -> str | None:
        if self.option == "prefix":
            return f"{self.when}, add `#{self.value}` to the name of the weights"
        flag = "--" + self.option.replace("_", "-")
        if flag not in flags or isinstance(self.value, dict):
            return None
        if isinstance(self.value, bool):
            return f"{self.when}, pass {flag}"
        values = self.value if isinstance(self.value, tuple) else (self.value,)
        return f"{self.when}, pass " + " ".join(f"{flag} {shlex.quote(v)}" for v in values)


class WeightsError(ArchError):
    """`otherwise` is the hint where none of the remedies is on offer. It names no option."""

    def __init__(self, message: str, *remedies: Remedy, otherwise: str | None = None) -> None:
        super().__init__(message, "; ".join(remedy.in_python() for remedy in remedies) or otherwise)
        self.message, self.remedies, self.otherwise = message, remedies, otherwise

    def suggests(self, option: str) -> bool:
        return any(remedy.option == option for remedy in self.remedies)


@contextmanager
def command_hints(*flags: str) -> Iterator[None]:
    """Words the hints of `import_weights` for a command that has these flags and no others."""
    try:
        yield
    except WeightsError as error:
        offered = filter(None, (remedy.in_command(flags) for remedy in error.remedies))
        raise ArchError(error.message, "; ".join(offered) or error.otherwise) from None
