"""Several outputs, opaque layers, and the passes that all back ends share."""

import pytest
import torch
from support.counting import kept_bytes
from support.graphs import SPAN, finished, nest, run, straight

import archdsl
from archdsl.analysis.diff import diff
from archdsl.analysis.summary import summarise
from archdsl.backends.figure import draw
from archdsl.backends.pytorch import generate
from archdsl.backends.table.diff import diff_report
from archdsl.backends.table.summary import summary_report
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.code import Text, X
from archdsl.ir.flat import flatten, to_networkx
from archdsl.ir.op import Op
from archdsl.ir.ops.activations import Tanh
from archdsl.ir.ops.merges import Add, Mul
from archdsl.ir.ops.opaque import Opaque
from archdsl.ir.ops.weighted import Conv
from archdsl.ir.shapes import Map
from archdsl.ir.structure import dense_connections, residuals
from archdsl.ir.unfold import open_all, unfold
from archdsl.ir.wiring import Part, Wirings
from archdsl.runtime.module import build

SHAPE, CONV = Map((4, 8, 8)), Conv(width=4, kernel=3)


class Halves(Op):
    hidden = True
    name = "halves"
    category = "shape"
    keeps = "view"

    def outputs(self, *inputs):
        return (inputs[0].with_channels(inputs[0].channels // 2),) * 2

    def function(self, *inputs):
        return Text("{}.chunk(2, 1)", (X,))


def test_an_operation_may_have_several_outputs():
    def gated(builder):
        value, gate = builder.add_layer(Halves(), (run(builder, 0, CONV),), SPAN)
        return builder.add_layer(Mul(), (value, run(builder, gate, Tanh())), SPAN)[0]

    builder = BlockBuilder(SHAPE)
    unused, second = builder.add_layer(Halves(), (nest(builder, 0, "glu", gated),), SPAN)
    run(builder, unused, Conv(width=9, kernel=1))
    graph = finished(builder, second)
    model, x = build(graph, plain=True), torch.randn(2, *SHAPE)
    y = model.glu.conv1(x)
    torch.testing.assert_close(model(x), (y[:, :2] * y[:, 2:].tanh())[:, 1:])
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))

    layers, outputs = flatten(graph)
    assert [layer.inputs for layer in layers[2:4]] == [
        ("glu.halves1:1",),
        ("glu.halves1", "glu.tanh1"),
    ]
    assert outputs == ("halves1:1",) and len(layers) == 5
    assert to_networkx(graph).has_edge("glu.halves1", "glu.tanh1")
    summary = summarise(graph, "layer")
    assert summary.rows[1].outputs == ((2, 8, 8), (2, 8, 8))
    assert (summary.totals.depth, summary.totals.receptive_field) == (1, (3, 3))
    assert summary.totals.memory == kept_bytes(model, x) - kept_bytes(model, x[:1].clone())
    assert "halves" in draw(graph, expand=True) and not diff(graph, graph).changes


def test_analyses_say_unknown_for_an_opaque_layer():
    graph = straight(SHAPE, CONV, Opaque("Deform", [Map((4, 4, 4))], params=10), CONV)
    before, opaque, after = summarise(graph, "layer").rows
    assert (before.receptive_field, before.depth, before.macs) == ((3, 3), 1, 9216)
    assert (opaque.params, opaque.macs, opaque.memory) == (10, "unknown", "unknown")
    assert (after.stride, after.receptive_field, after.depth) == ("unknown",) * 3
    assert after.macs == 2304
    report = summary_report(summarise(graph))
    assert report["params"] == 2 * 148 + 10
    for key in ("macs", "depth", "receptive_field", "activation_bytes"):
        assert report[key] == "unknown"
    assert "unknown MACs" in str(report) and "unknown MACs" in draw(graph)
    assert "→ unknown" in str(diff_report(diff(straight(SHAPE, CONV), graph), "a", "b"))
    assert summarise(straight(SHAPE, Opaque("Blur", [SHAPE], macs=7))).totals.macs == 7
    with pytest.raises(archdsl.ArchError, match="`Deform` has no PyTorch form"):
        generate(graph)


def layers_of(body):
    return unfold(archdsl.parse(f"network N {{\ninput 4x8x8\n{body}\n}}").ir.root, open_all)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("basic(4)", [(1, [])]),
        ("basic(8)", [(1, ["conv", "bn"])]),
        ("residual(shortcut = C) { relu }", [(1, ["conv", "bn"])]),
        ("add(identity, conv(4, 3)) -> add(relu, identity)", [(0, []), (1, [])]),
        ("add(conv(8, 1), conv(8, 3) -> relu -> conv(8, 3))", [(0, ["conv"])]),
        ("add(conv(8, 1), conv(8, 3))", []),
        ("input other: 4x8x8\nadd(identity, other)", []),
    ],
)
def test_residuals_are_found_however_they_are_written(body, expected):
    found = residuals(layers_of(body))
    assert [(r.port, [node.target.name for node in r.shortcut]) for r in found] == expected


def test_dense_connections_are_found_however_they_are_written():
    body = "dense { conv(2, 3) } -> concat(conv(2, 1), identity) -> concat(relu, tanh)"
    assert [found.port for found in dense_connections(layers_of(body))] == [0, 1]


def test_wirings_differ_by_order_only_if_asked():
    a, b = Part("a", [0], [1]), Part("b", [0], [2])
    one, other = [a, b, Part(Add, [1, 2], [3], True)], [b, a, Part(Add, [2, 1], [3], True)]
    wirings = Wirings()
    assert wirings.of([0], one, [3]) != wirings.of([0], other, [3])
    assert wirings.of([0], one, [3], False) == wirings.of([0], other, [3], False)
    assert wirings.of([0], [a], [1]) == wirings.of([7], [Part("a", [7], [9])], [9])
