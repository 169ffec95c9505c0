"""The plain module under torch's own tools, and at sizes that the spec would refuse."""

import random

import pytest
import torch
from support.any_spec import any_spec
from support.shipped import each_shipped_name
from support.sized_spec import any_arguments, sized_spec

import archdsl
from archdsl.runtime.examples import example_inputs

pytestmark = [
    pytest.mark.filterwarnings("ignore:Using padding=.same."),
    pytest.mark.filterwarnings("ignore:.*torch.jit"),
]


def assert_scripts_and_traces(net):
    model, xs = net.to_torch(plain=True).eval(), example_inputs(net.ir, 1)
    if net.ir.root.layers > 2000:  # Untrained, such a network overflows float32.
        model, xs = model.double(), [x.double() for x in xs]
    with torch.no_grad():
        expected = model(*xs)
        torch.testing.assert_close(torch.jit.script(model)(*xs), expected)
        torch.testing.assert_close(torch.fx.symbolic_trace(model)(*xs), expected)


def assert_compiles_and_exports(net):
    model, x = net.to_torch(plain=True).eval(), torch.randn(2, *net.input_shape)
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(model, fullgraph=True, backend="eager")
        torch.testing.assert_close(compiled(x), model(x))
        exported = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("n")}])
        x = torch.randn(3, *net.input_shape)
        torch.testing.assert_close(exported.module()(x), model(x))


def random_net(seed):
    rng = random.Random(seed)
    while seed % 2:
        try:
            return archdsl.parse(sized_spec(rng.random(), seed % 4 > 1), **any_arguments(rng))
        except archdsl.SpecError:
            continue
    return archdsl.parse(any_spec(seed, seed % 4 > 1))


def seeds(quick, all):
    return [*range(quick), *(pytest.param(n, marks=pytest.mark.slow) for n in range(quick, all))]


@pytest.mark.parametrize("name", each_shipped_name())
def test_a_shipped_spec_scripts_and_traces(name):
    net = archdsl.load(name)
    shape = net.input_shape
    if shape[-1] > 100 and "alexnet" not in name:
        net = net.set(input=(*shape[:-2], 64, 64) if len(shape) > 2 else (16,))
    assert_scripts_and_traces(net)


@pytest.mark.parametrize("seed", seeds(16, 200))
def test_a_random_spec_scripts_and_traces(seed):
    assert_scripts_and_traces(random_net(seed))


@pytest.mark.parametrize("seed", seeds(2, 60))
def test_a_random_spec_compiles_whole_and_exports(seed):
    assert_compiles_and_exports(random_net(seed))


def test_stochastic_depth_scripts_and_traces_in_training():
    model = archdsl.parse("network N {\ninput 2x3x3\ndrop_path(0.5)\n}").to_torch(plain=True)
    for form in (torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert set(form(torch.ones(64, 2, 3, 3)).flatten(1).mean(1).tolist()) == {0, 2}


CAN_DIFFER = {
    "shortcut": "residual(shortcut = avg_pool(2) -> conv(16, 1)) { conv(16, 3, stride = 2) }",
    "fixed size": "add(identity, adaptive_avg_pool(input.rows))",
    "product": "mul(conv(8, [3, 1], stride = [2, 1]), avg_pool([2, 1]) -> sigmoid)",
    "vector": "add(channel_mean -> avg_pool(2) -> flatten, subsample(4) -> flatten -> linear(4))",
    "in a stage": "stage s: 2 x add(identity, max_pool(2) -> upsample(2))",
}


@pytest.mark.parametrize("case", CAN_DIFFER)
def test_sides_that_differ_at_run_time_are_refused(case):
    net = archdsl.parse(f"network N {{\ninput 8x4x4\n{CAN_DIFFER[case]}\n}}")
    model = net.to_torch(plain=True)
    for form in (model, net.to_torch(), torch.jit.script(model), torch.fx.symbolic_trace(model)):
        assert form(torch.randn(1, 8, 4, 4)).shape[1:] == net.output_shape
        with pytest.raises((ValueError, torch.jit.Error), match="at this size"):
            form(torch.randn(1, 8, 3, 3))


def test_a_checked_sum_and_product_compile_and_export():
    body = f"{CAN_DIFFER['product']}\n{CAN_DIFFER['shortcut']}"
    assert_compiles_and_exports(archdsl.parse(f"network N {{\ninput 8x4x4\n{body}\n}}"))


@pytest.mark.parametrize(
    "body",
    [
        "basic(16, stride = 2, shortcut = D) -> basic(20, 3, pool_pad) -> basic(24, 2, A)",
        "squeeze_excite(2) -> mul(identity, channel_mean -> conv(1, 7))",
        "add(identity, max_pool(2) -> resize(input))",
        "add(conv(8, 3, stride = 2) -> conv(8, 1, stride = 2), conv(8, 5, stride = 4))",
    ],
)
def test_sides_that_cannot_differ_are_not_checked(body):
    net = archdsl.parse(f"network N {{\ninput 8x12x12\n{body}\n}}")
    assert "alike" not in net.source()
    for size in (7, 9, 10):
        output = net.to_torch(plain=True)(torch.randn(2, 8, size, size))
        assert output.shape[1:] == net.set(input=(8, size, size)).output_shape


def network(shape, body):
    return archdsl.parse(f"network N {{\n input {shape}\n {body}\n}}")


@pytest.mark.parametrize(
    ("shape", "body", "others"),
    [
        ("2x1x4", 'rearrange("b c 1 w -> b c w")', [(2, 3, 4)]),
        ("2x4x4", 'rearrange("b c h w -> b c w h", h = 4)', [(2, 3, 4)]),
        (
            "2x4",
            'input o: 2x4\n einsum(identity, o, "b c n, b d n -> b c d")',
            [(2, 4), (2, 1)],
        ),
        ("tokens(4, 4)", "input o: tokens(4, 4)\n attend(input, o, 2)", [(4, 4), (3, 4)]),
        ("2x1x4", "grid -> positions", [(2, 3, 4)]),
    ],
)
def test_a_size_that_the_spec_would_refuse_raises(shape, body, others):
    net = network(shape, body)
    assert_scripts_and_traces(net)
    with pytest.raises((ValueError, RuntimeError)):
        net.to_torch()(*[torch.randn(2, *other) for other in others])


@pytest.mark.parametrize("count", [4, 7])
def test_a_long_sum_scripts(count):
    assert_scripts_and_traces(network("2x4x4", f"add([conv(2, 1) for i in range({count})])"))


def test_a_mask_of_booleans_is_not_taken_for_a_bias():
    model = network("tokens(4, 4)", "input keep: [4]\n attention(2, score_bias = keep)").to_torch()
    with pytest.raises(ValueError, match="is added"):
        model(torch.randn(1, 4, 4), torch.tensor([[True, True, False, False]]))


def test_indices_have_the_modules_type_and_stay_exact_under_autocast():
    model = network("ids(4)", "embedding(9, 4) + (indices(4) -> linear(4))").to_torch()
    assert model.double()(torch.ones(2, 4).long()).dtype == torch.float64
    with torch.autocast("cpu"):
        counted = network("[2]", "linear(2) -> indices(1000)").to_torch()(torch.ones(1, 2))
    assert counted[0].tolist() == [*range(1000)]


def test_prelu_has_a_slope_for_each_channel_of_tokens():
    model, x = network("tokens(3, 2)", "prelu").to_torch(), -torch.ones(1, 3, 2)
    model.prelu1.weight.data = torch.tensor([0.1, 0.5])
    torch.testing.assert_close(model(x), x * model.prelu1.weight)


@pytest.mark.parametrize("unit", ["basic", "bottleneck"])
def test_a_library_block_takes_a_stride_for_each_side(unit):
    assert network("3x4x8x8", f"{unit}(4, stride = [1, 2, 2])").output_shape[1:] == (4, 4, 4)
