"""A network's `input` and `output` lines."""

from __future__ import annotations

from collections.abc import Mapping

from archdsl.diagnostics import Fault, Span
from archdsl.elaborate.built_in import BUILT_IN, IDS
from archdsl.elaborate.context import Frame
from archdsl.elaborate.describing import describe
from archdsl.elaborate.reporting import origins
from archdsl.elaborate.values import Arguments, Bound, Callee, Site, Tensor, Value, plain
from archdsl.ir.derivation import Expression, Operand
from archdsl.ir.ops.merges import Fallback
from archdsl.ir.options import SHAPE
from archdsl.ir.shapes import Ids, Shape, Tokens, show, written
from archdsl.syntax import tree

_SMALLEST_IMAGE = 28
_KINDS: dict[Callee, type[Shape]] = {BUILT_IN.names["tokens"].callee: Tokens, IDS: Ids}
_EXAMPLES = {"tokens": "tokens(197, 768)", "ids": "ids(1024)"}


class Interface:
    """What a network takes and returns. Only the root's `input` lines make inputs."""

    def __init__(self, is_root: bool, given: Arguments, sites: Mapping[str, Site]) -> None:
        self.is_root = is_root
        self.input_names: list[str] = []
        self.optional: set[str] = set()
        self.outputs: dict[str, int] = {}
        self.result: int | None = None
        """The first of its `output`s, which is what it gives where it is called like a block."""
        self._given, self._sites = given, sites
        self._missed = False

    def require_input(self, span: Span) -> None:
        if self.is_root and not self.input_names and not self._missed:
            self._missed = True
            raise missing_input(span)

    def declare_input(self, run: Frame, node: tree.Input) -> None:
        if node.label:
            self._declare_named(run, node, node.label)
        elif self.is_root:
            if self.input_names:
                hint = (
                    "it comes once, before the layers; name any other, as in `input depth: 1x32x32`"
                )
                raise Fault("this network already has its input", hint)
            self.input_names.append("input")
            shape, axes = self._shape(run, node, "input")
            run.into.set_entry(shape)
            run.into.derivation.axes = tuple([a if type(a) is Expression else None for a in axes])

    def _shape(self, run: Frame, node: tree.Input, name: str) -> tuple[Shape, tuple[Operand, ...]]:
        """The shape, and the expression of each axis."""
        site, declared = (node.shape, run.scope), node.shape
        if name not in self._given:
            kind, axes = _parts(run.evaluator.value(declared, run.scope, run.defaults), site)
            return _checked(kind, plain(axes), site), tuple(map(run.into.derivation.express, axes))
        site = self._sites.get(name, site)
        kind, axes = _parts(self._given[name], site)
        if not kind and isinstance(declared, tree.Call) and isinstance(declared.callee, tree.Name):
            # Bare numbers change the size of tokens or ids, and not their kind.
            like = run.evaluator.callee(declared.callee, run.scope, run.defaults).callee
            kind = like if like in _KINDS else None
        shape = _checked(kind, plain(axes), site)
        if not kind and isinstance(declared, tree.Literal) and type(declared.value) is tuple:
            _refuse_missing_channels(shape, written(declared.value), site)
        return shape, tuple(shape)

    def _declare_named(self, run: Frame, node: tree.Input, label: tree.Name) -> None:
        run.check_label(label)
        into, tensor, fallback = run.into, None, None
        if node.fallback:
            value = run.evaluator.step(node.fallback, run.scope, run.defaults)
            tensor = fallback = run.runner.apply(
                value, into, run.x, run.defaults, node.fallback.span
            )
        if self.is_root:
            if self.optional and fallback is None:
                raise Fault("an input that is required cannot follow one that is optional")
            tensor = into.add_input(*self._shape(run, node, label.text))
            if fallback is not None:
                tensor = into.add_layer(Fallback(), (tensor, fallback), node.span)[0]
        if tensor is None:
            raise Fault(
                f"a network that is called like a block cannot be given its input `{label.text}`",
                "give that input a fallback with `= …`",
            )
        name = into.add_label(label.text, tensor)
        run.scope.names[label.text] = Tensor(into, tensor, name)
        self.input_names.append(name)
        if fallback is not None:
            self.optional.add(name)

    def declare_outputs(self, run: Frame, node: tree.Output) -> None:
        if self.outputs:
            raise Fault("this network already has its `output`", "list them all: `output a, b`")
        for item in node.tensors:
            value = run.evaluator.tensors(item, run.scope, run.defaults)
            for tensor in value if type(value) is tuple else [value]:
                name = tensor.label or "input"
                if name in self.outputs:
                    raise Fault(f"`{name}` is returned twice", span=item.span)
                self.outputs[name] = run.into.borrow(tensor.owner, tensor.number)
            if self.result is None:
                self.result = run.runner.apply(value, run.into, run.x, run.defaults, item.span)


def missing_input(span: Span) -> Fault:
    hint = "start the network with a line such as `input 3x32x32`"
    return Fault("the network's input is not declared before its layers", hint, span)


def _parts(value: Value, site: Site) -> tuple[Callee | None, tuple[Value, ...]]:
    """`tokens` or `ids`, if an input's value is a call of one, and its axes."""
    if type(value) is Bound and value.callee in _KINDS:
        given = value.arguments
        return value.callee, tuple([given[p] for p in value.callee.parameters if p in given])
    if type(value) is tuple or type(plain(value)) is int:
        return None, value if type(value) is tuple else (value,)
    raise _not_a_shape(value, site)


def _not_a_shape(value: Value, site: Site) -> Fault:
    return Fault(
        f"an input must be {SHAPE.meaning}, but is {describe(value)}",
        "leave out the batch" if type(value) is tuple and len(value) == 5 else None,
        site[0].span,
        origins(site),
    )


def _checked(kind: Callee | None, axes: tuple[Value, ...], site: Site) -> Shape:
    numbers = SHAPE.convert(axes)
    if kind:
        if not isinstance(numbers, tuple) or len(numbers) != len(kind.parameters):
            form = f"{kind.name}({', '.join(kind.parameters)})"
            raise Fault(
                f"this input is `{form}`, with whole numbers of at least 1, "
                f"but is given {describe(axes)}",
                f"write it as in `{_EXAMPLES[kind.name]}`",
                site[0].span,
                origins(site),
            )
        return _KINDS[kind](numbers)
    if not isinstance(numbers, tuple):
        raise _not_a_shape(axes[0] if len(axes) == 1 else axes, site)
    shape = written(numbers)
    # One column of many unequal rows is a signal, not an image, and is left alone.
    if (
        len(shape.sides) == 2
        and min(shape[:2]) >= 8
        and (shape[2] == 3 or (shape[2] == 1 and shape[0] == shape[1]))
    ):
        rows, columns, channels = shape
        raise Fault(
            f"this input has {rows} channels of {columns}×{channels} pixels",
            f"channels come first: write `{channels}x{rows}x{columns}`",
            site[0].span,
        )
    if len(shape) == 4 and shape[:2] in ((1, 1), (1, 3)) and min(shape[2:]) >= _SMALLEST_IMAGE:
        raise Fault(
            f"this input is a volume only {shape[1]} deep, and looks like a batch of one image",
            f"leave out the batch: write `{'x'.join(map(str, shape[1:]))}`",
            site[0].span,
        )
    return shape


def _refuse_missing_channels(shape: Shape, declared: Shape, site: Site) -> None:
    """`224` and `224x224` in place of an image are its size, and not a vector or a signal."""
    if len(shape) < len(declared) and len(shape) < 3 and shape[0] == shape[-1]:
        meant = [declared.channels, *[shape[0]] * len(declared.sides)]
        raise Fault(
            f"this input is declared as {show(declared)}, but is given {show(shape)}",
            f"write the channels and then every side, as in `{'x'.join(map(str, meant))}`"
            + "; a square 1-D map goes in the spec's own `input` line" * (len(shape) == 2),
            site[0].span,
        )
