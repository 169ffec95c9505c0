"""Finds the layers that are exactly a block of the library, wherever the source's modules part."""

from __future__ import annotations

from collections.abc import Iterable

from archdsl.importer.structure.forms import (
    Callee,
    Node,
    Value,
    Wire,
    Word,
    common,
    is_call,
    read_counts,
)
from archdsl.importer.structure.vocabulary import as_word, spelled

_USUAL: dict[str, Value] = {
    "causal": False,
    "width": 0,
    "bias": True,
    "dropout": 0,
    "rotary": False,
    "base": 10000,
    "relative": False,
    "shift": 0,
}
_ATTENTION, _PROJECTING = (
    Callee(
        "attention",
        ("heads", "key_heads", *_USUAL, *more),
        _USUAL | {name: Word("") for name in more},
        {"key_heads": "heads"},
        takes_labels=True,
        is_heavy=True,
    )
    for more in ((), ("project",))
)
_WINDOW_ATTENTION = Callee(
    "window_attention",
    ("heads", "size", "shift", "relative", "dropout"),
    {"shift": 0, "relative": True, "dropout": 0},
    takes_labels=True,
    is_heavy=True,
)
_SQUEEZE_EXCITE = Callee(
    "squeeze_excite",
    ("ratio", "hidden", "activation", "gate"),
    {"ratio": 16, "hidden": 0, "activation": Word("relu"), "gate": Word("sigmoid")},
    takes_labels=True,
    is_heavy=True,
)


def with_library_blocks(nodes: list[Node], results: Iterable[Wire]) -> list[Node]:
    finder = _Finder(nodes, results)
    for node in nodes:
        finder.attention(node)
        finder.window_attention(node)
        finder.squeeze_excite(node)
    found = [finder.makers[node.output] for node in nodes if node.output in finder.makers]
    _prefer_ratio([node for node in found if node.callee is _SQUEEZE_EXCITE])
    return found


def _prefer_ratio(gates: list[Node]) -> None:
    sizes = {(node.output.shape.channels, node.options["hidden"]) for node in gates}
    for ratio in (16, 4, 8, 2, 32):
        if all(max(1, channels // ratio) == hidden for channels, hidden in sizes):
            for node in gates:
                node.options |= {"ratio": ratio, "hidden": 0}
            return


class _Finder:
    """Each method takes the node that would be the last of its block."""

    def __init__(self, nodes: list[Node], results: Iterable[Wire]) -> None:
        self.makers = {node.output: node for node in nodes}
        self._reads = read_counts(nodes, results)

    def _private(self, wire: Wire | None, reads: int = 1) -> Node | None:
        """The maker of a tensor that nothing else reads."""
        node = self.makers.get(wire) if wire else None
        return node if node and self._reads[node.output] == reads and not node.tie else None

    def _before(self, node: Node | None) -> Node | None:
        return self._private(node.inputs.get("")) if node else None

    def _fuse(
        self, callee: Callee, parts: list[Node], inputs: dict[str, Wire], options: dict[str, Value]
    ) -> None:
        for part in parts:
            del self.makers[part.output]
            self._reads.subtract(part.inputs.values())
        self._reads.update(inputs.values())
        output, scope = parts[-1].output, common([part.scope for part in parts])
        self.makers[output] = Node(callee, inputs, output, scope, options)

    def attention(self, last: Node) -> None:
        core = self._before(last)
        if last.tie or not (core and core.callee.name == "attend" and last.callee.name == "linear"):
            return
        heads, parts = core.options["heads"], [core]
        bias_maker = self._private(given := core.inputs.get("score_bias"))
        relative = is_call(bias_maker, "relative_bias", heads=heads)
        if relative and bias_maker:
            if bias_maker.inputs[""] is not core.inputs[""]:
                return
            parts.append(bias_maker)
        query = self._private(core.inputs[""], 1 + relative)
        key, value = (self._private(core.inputs[port]) for port in ("key", "value"))
        base = query.options.get("base") if query else None
        if base is not None:
            counts = ((query, heads), (key, core.options["key_heads"]))
            if not all(is_call(turn, "rotary", heads=count, base=base) for turn, count in counts):
                return
            assert query and key
            parts += [query, key]
            query, key = self._before(query), self._before(key)
        if not (query and key and value):
            return
        bias, inner = query.options.get("bias", True), query.output.shape.channels
        layers = (query, key, value)
        if not all(
            is_call(n, "linear", features=n.output.shape.channels, bias=bias) for n in layers
        ):
            return
        x, context = query.inputs[""], key.inputs[""]
        if value.inputs[""] is not context or value.output.shape != key.output.shape:
            return
        if not is_call(last, "linear", features=x.shape.channels, bias=last.options["bias"]):
            return
        options = core.options | {"bias": bias, "relative": relative, "rotary": base is not None}
        options |= {"base": base or 10000, "width": inner * (inner != x.shape.channels)}
        if last.options["bias"] != bias:
            options["project"] = Word(f"linear(bias = {spelled(last.options['bias'])})")
        inputs = {"": x} | ({} if context is x else {"source": context})
        inputs |= {"score_bias": given} if given and not relative else {}
        callee = _PROJECTING if "project" in options else _ATTENTION
        self._fuse(callee, [*parts, *layers, last], inputs, options)

    def window_attention(self, last: Node) -> None:
        core = self._before(last)
        cut = self._before(core)
        if not (core and cut and core.callee is _ATTENTION and len(core.inputs) == 1):
            return
        options = {name: core.options[name] for name in ("heads", "shift", "relative", "dropout")}
        size, shift = cut.options.get("size", 0), options["shift"]
        if (
            core.options == _USUAL | options | {"key_heads": options["heads"]}
            and is_call(cut, "windows", size=size, shift=shift)
            and is_call(last, "join_windows", shift=shift)
            and last.inputs["like"] is cut.inputs[""]
        ):
            self._fuse(_WINDOW_ATTENTION, [cut, core, last], cut.inputs, options | {"size": size})

    def squeeze_excite(self, last: Node) -> None:
        if last.callee.name != "mul":
            return
        a, b = last.inputs.values()
        for x, scale in ((a, b), (b, a)):
            parts: list[Node] = []
            node = self._private(scale)
            while node and len(parts) < 5:
                parts.insert(0, node)
                node = self._before(node)
            if len(parts) < 5 or parts[0].inputs.get("") is not x:
                continue
            pool, squeeze, activation, excite, gate = parts
            hidden = squeeze.output.shape.channels
            if (
                is_call(pool, "global_avg_pool")
                and is_call(squeeze, "conv", width=hidden, kernel=1, bias=True)
                and is_call(excite, "conv", width=x.shape.channels, kernel=1, bias=True)
                and all(n.op and n.op.category == "activation" for n in (activation, gate))
            ):
                last.inputs = {"0": x, "1": scale}
                layers = {"activation": as_word(activation), "gate": as_word(gate)}
                options: dict[str, Value] = {"ratio": 16, "hidden": hidden, **layers}
                self._fuse(_SQUEEZE_EXCITE, [*parts, last], {"": x}, options)
                return
