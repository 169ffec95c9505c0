"""The classes and functions that a file defines, each under a name of its own."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from archdsl.backends.pytorch import helpers, printing
from archdsl.backends.pytorch.arithmetic import Arithmetic
from archdsl.backends.pytorch.names import GLOBALS, Names, camel_case
from archdsl.ir.code import Call, Text
from archdsl.ir.terms import Atom

USUAL_MODULE = "my_layers"
_ALWAYS_RESERVED = (GLOBALS - {"speed_up"}).union(
    """Any ChannelScale DropPath LayerNorm2d Routing chain crop_like given_or he_init mask_capsules
    normal_init one_hot scale_init shuffle_channels squash to_capsules""".split()  # noqa: SIM905
)
"""No class and no input has these names. The list is closed: callers rely on the names they get."""


class _Definition(NamedTuple):
    text: str
    uses: set[str]


class Origin(NamedTuple):
    """Where a file imports the class of an `extern` from."""

    module: str
    name: str


class Definitions:
    def __init__(self, origins: Mapping[str, Origin], freed: Set[str] = frozenset()) -> None:
        """`freed` names helpers that the file does not need, and whose names its own may have."""
        self._origins, self._freed = origins, freed
        self._wanted: set[str] = set()
        self.layers: dict[str, tuple[str, Origin]] = {}
        """For each `extern`, the global that holds its class, and where that comes from."""
        self._globals = {*GLOBALS, *helpers.names()} - freed
        self._names = Names(frozenset(self._globals))
        self._classes: dict[tuple[str, str], str] = {}
        self._functions: dict[Atom, str] = {}
        self._written: dict[str, _Definition] = {}

    def take(self, wanted: str) -> str:
        name = self._names.take(wanted)
        self._wanted.add(wanted)
        self._globals.add(name)
        return name

    def supplied(self, layer: str) -> str:
        if layer not in self.layers:
            usual = Origin(USUAL_MODULE, Names(()).take(camel_case(layer)))
            origin = self._origins.get(layer, usual)
            self.layers[layer] = self.take(origin.name), origin
        return self.layers[layer][0]

    def locals(self) -> Names:
        """Names that hide no global."""
        return Names(self._globals)

    def forward_locals(self, inputs: Iterable[str], calls: Iterable[str]) -> Names:
        """Likewise, but an input may hide a global that its `forward` does not call."""
        hidden = {*inputs} - _ALWAYS_RESERVED - {name.partition(".")[0] for name in calls}
        return Names(self._globals - hidden)

    def add_class(self, wanted: str, lines: list[str], uses: set[str], name: str = "") -> str:
        """Returns its name. Classes with equal text are one."""
        key = (wanted, "\n".join(lines))
        if key not in self._classes:
            name = self._classes[key] = name or self.take(wanted)
            text = f"class {name}(nn.Module):\n{key[1]}"
            self._written[name] = _Definition(text, uses)
        return self._classes[key]

    def function(self, function: Atom) -> str:
        """The name of one of the spec's functions, which is written when it is first needed."""
        if function not in self._functions:
            name, names, uses = self.take(function.name), self.locals(), {"Fraction"}
            parameters = {given: names.take(given[1:]) for given in function.parameters}

            def name_of(atom: Atom) -> str | None:
                return self.function(atom) if atom.kind == "function" else parameters.get(atom)

            body = Arithmetic(name_of, uses).code(function.operands[0])
            declared = tuple([Text(f"{each}: Fraction") for each in parameters.values()])
            result = "int" if function.whole else "Fraction"
            lines = printing.statement(Call(name, declared), 0, "def ", f" -> {result}:")
            lines += printing.statement(body, 1, "return ")
            self._functions[function], self._written[name] = (
                name,
                _Definition("\n".join(lines), uses),
            )
        return self._functions[function]

    def _used_by(self, network: str) -> set[str]:
        used, pending = {"torch", "nn"}, {network}
        while pending:
            used.add(name := pending.pop())
            if name in self._written:
                pending |= self._written[name].uses - used
        return used

    def needlessly_avoided(self, network: str) -> set[str]:
        """The helpers' names that the spec's own definitions wanted, and could have had."""
        avoided = (self._wanted & helpers.names()) - _ALWAYS_RESERVED
        return avoided and avoided - helpers.reached_from(self._used_by(network))

    def needed_by(self, network: str) -> helpers.Needed:
        """The classes, each after those that it uses, and then the functions and the helpers."""
        used, own = self._used_by(network), [*self._classes.values(), *self._functions.values()]
        imports, library = helpers.needed_by(used - self._freed)
        return helpers.Needed(imports, [self._written[n].text for n in own if n in used] + library)
