"""Maps with one to three sides, tokens and token ids, against torch."""

import random

import pytest
import torch
from support.counting import kept_bytes, measure, shapes
from support.graphs import SPAN, finished, run, straight
from support.token_specs import without_token_ops

import archdsl
from archdsl.analysis.summary import summarise
from archdsl.diagnostics import Fault
from archdsl.ir.builder import BlockBuilder
from archdsl.ir.ops import OPS
from archdsl.ir.shapes import Capsules, Ids, Map, Tokens, Vector
from archdsl.runtime.module import build

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.")
ON_MAPS = [name for name, op in OPS.items() if Map in op.takes and op.category != "capsule"]
ON_MAPS = [name for name in ON_MAPS if name not in ("reshape", "rearrange", "einsum")]


def op(name, **options):
    return OPS[name].of(options)


def random_op(name, sides, rng):
    candidates = [1, 2, 2, 3, 4, 8, 0, 0.25, True, False, "same", "valid", "nearest", "bilinear"]
    candidates += ["auto", "same_tf", "zeros", "reflect", "replicate", "circular"]
    candidates += [tuple(rng.randint(1, 3) for _ in range(sides)) for _ in range(4)]
    options = {
        key: rng.choice([c for c in candidates if option.kind.convert(c) is not None])
        for key, option in OPS[name].options.items()
        if (option.default is None and not option.follows) or rng.random() < 0.4
    }
    if "over" in options:
        options["over"] = rng.choice(["channels", "positions"])
    return op(name, **options)


def random_graphs(name, sides, count):
    """A convolution, so that a gradient flows, and then the operation."""
    rng = random.Random(f"{name}{sides}")
    while count:
        builder = BlockBuilder(Map.of(2, [rng.choice([2, 4, 5, 6]) for _ in range(sides)]))
        x, layer = run(builder, 0, op("conv", width=8, kernel=1)), random_op(name, sides, rng)
        inputs = [x]
        if layer.operands:
            inputs.append(run(builder, x, op("subsample", stride=2)))
        if layer.branches:
            inputs.append(run(builder, x, op("global_avg_pool" if name == "mul" else "tanh")))
        try:
            (y,) = builder.add_layer(layer, tuple(inputs), SPAN)
        except Fault:
            continue
        count -= 1
        yield layer, finished(builder, y)


@pytest.mark.parametrize("sides", [1, 3])
@pytest.mark.parametrize("name", without_token_ops(ON_MAPS))
def test_shape_costs_and_memory_agree_with_torch(name, sides):
    for layer, graph in random_graphs(name, sides, 6 if len(OPS[name].options) > 3 else 2):
        model, shape = build(graph, plain=True), graph.input_shapes[0]
        output, params, macs = measure(model, torch.randn(2, *shape))
        assert (shapes(output), params, macs) == (
            graph.output_shapes[0],
            graph.root.params,
            graph.root.macs,
        ), layer
        more, fewer = (kept_bytes(model.train(), torch.randn(n, *shape)) for n in (3, 2))
        assert summarise(graph).totals.memory == pytest.approx(more - fewer, abs=4), layer


@pytest.mark.parametrize("sides", [1, 2, 3])
def test_a_receptive_field_is_the_span_of_the_gradient(sides):
    graph = straight(
        Map.of(1, [48, 30, 20][:sides]),
        op("conv", width=2, kernel=(5, 3, 1)[:sides], stride=(2, 1, 1)[:sides], init=1),
        op("avg_pool", kernel=2),
        op("conv", width=2, kernel=3, dilation=(2, 1, 1)[:sides], init=1),
        op("conv_transpose", width=1, kernel=2, stride=2, init=1),
    )
    x = torch.randn(1, *graph.input_shapes[0], requires_grad=True)
    y = build(graph, plain=True)(x)
    y[(0, 0, *[side // 2 for side in y.shape[2:]])].backward()
    reached = x.grad[0, 0].nonzero()
    summary = summarise(graph)
    assert summary.totals.receptive_field == tuple(reached.amax(0) - reached.amin(0) + 1)
    assert summary.rows[-1].stride == (2, 1, 1)[:sides]


@pytest.mark.parametrize("sides", [1, 3])
def test_pixel_shuffling_orders_channels_as_torch_does_for_two_sides(sides):
    shape = Map.of(2 * 2**sides, [2, 3, 4][:sides])
    x = torch.randn(1, *shape)
    y = build(straight(shape, op("pixel_shuffle", scale=2)))(x)
    corner = (1, 0, 0)[:sides]
    cell = y[(0, slice(None), *[slice(start, None, 2) for start in corner])]
    assert torch.equal(cell, x[0, 2 ** (sides - 1) :: 2**sides])
    back = straight(Map(y.shape[1:]), op("pixel_unshuffle", scale=2))
    assert torch.equal(build(back)(y), x)


def test_layers_act_on_the_channels_of_tokens():
    builder = BlockBuilder(Tokens((5, 6)))
    x = run(builder, 0, op("layer_norm"), op("linear", features=4), op("channel_scale"))
    (x,) = builder.add_layer(op("concat"), (x, 0), SPAN)
    graph = finished(builder, run(builder, x, op("channel_slice", start=1, stop=8), op("softmax")))
    output, params, macs = measure(build(graph, plain=True), torch.randn(2, 5, 6))
    assert graph.output_shapes == (Tokens((5, 7)),) == (shapes(output),)
    assert (graph.root.params, graph.root.macs) == (params, macs) == (12 + 28 + 4, 5 * 6 * 4)
    torch.testing.assert_close(output.sum(-1), torch.ones(2, 5))


def test_the_rank_does_not_tell_the_kind():
    kinds = [Map((5, 6)), Tokens((5, 6)), Capsules((5, 6))]
    assert all(shape == (5, 6) for shape in kinds) and len(set(kinds)) == 3
    assert [(s.channels, s.sides) for s in kinds] == [(5, (6,)), (6, ()), (5, ())]
    assert straight(Map((5, 6)), op("routing", count=2, size=3)).output_shapes == ((2, 3),)


@pytest.mark.parametrize(
    ("shape", "layer", "message"),
    [
        (Tokens((5, 6)), op("conv", width=1, kernel=1), "needs a feature map, but gets tokens"),
        (Map((5, 6)), op("linear", features=1), "needs a vector, but gets a feature map"),
        (Ids((5,)), op("linear", features=1), "but gets token ids"),
        (Vector((5,)), op("max_pool", kernel=1), "but gets a vector"),
        (Map((5, 6)), op("max_pool", kernel=(1, 2)), "2 numbers, but its 5×6 map has 1 side"),
    ],
)
def test_a_layer_refuses_other_kinds(shape, layer, message):
    with pytest.raises(Fault, match=message):
        straight(shape, layer)


@pytest.mark.parametrize(
    "body",
    [
        "residual { routing(6, 4) }",
        "routing(6, 4)\nresidual(shortcut = B) { flatten -> linear(24) -> reshape(6x4) }",
        "input other: 6x4 = routing(6, 4)\nadd(identity, other) -> bn -> squash",
    ],
)
def test_two_written_numbers_still_serve_as_capsules(body):
    net = archdsl.parse(f"network N {{\ninput 6x4\n{body}\n}}")
    assert shapes(net.to_torch(plain=True)(torch.randn(2, 6, 4))) == net.output_shape == (6, 4)


@pytest.mark.parametrize("shape", [(12, 50), (1, 8, 9, 10)])
def test_a_written_shape_is_a_map_with_one_to_three_sides(shape):
    net = archdsl.parse("network N {\ninput 3x8x8\nconv(4, 3) -> bn\n}", input=shape)
    assert net.ir.input_shapes == (Map(shape),) and net.output_shape == (4, *shape[1:])
