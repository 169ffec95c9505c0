"""A generated class builds what the spec says for its arguments, or refuses them."""

import inspect
import random
import sys

import pytest
import torch
from support.counting import shapes
from support.shipped import each_shipped_name
from support.sized_spec import any_arguments, sized_spec
from torch import nn

import archdsl

pytestmark = pytest.mark.filterwarnings("ignore:Using padding=.same.")


def class_of(net, name=None):
    with torch.device("meta"):
        network = type(net.to_torch(plain=True))
    return getattr(sys.modules[network.__module__], name) if name else network


def offered(network):
    return [name for name in inspect.signature(network).parameters if name != "kwargs"]


def seeded(action, *arguments, **options):
    torch.manual_seed(0)
    return action(*arguments, **options)


def layout(model):
    """Every module's name, and what it is unless the file defines it. An idle shortcut is none."""
    leaves = {name: m for name, m in model.named_modules() if not list(m.children())}
    return [
        (name, repr(module) if name in leaves and "torch" in type(module).__module__ else "")
        for name, module in model.named_modules()
        if not (type(module) is torch.nn.Identity and "shortcut" in name.rpartition(".")[2])
    ], [(key, tensor.shape) for key, tensor in model.state_dict().items()]


def assert_is(model, net):
    """The model is what the spec compiles to, in modules, starting weights and outputs."""
    expected = seeded(net.to_torch, plain=True)
    assert layout(model) == layout(expected)
    assert sum(weight.numel() for weight in model.parameters()) == net.params
    x = torch.randn(2, *net.input_shape)
    output = seeded(model, x)
    assert shapes(output) == net.output_shape
    torch.testing.assert_close(output, seeded(expected, x), rtol=0, atol=0, equal_nan=True)


def respecified(net, arguments):
    """The spec with a class's arguments."""
    arguments = dict(arguments)
    if "in_channels" in arguments:
        arguments["input"] = (arguments.pop("in_channels"), *net.input_shape[1:])
    return net.set(**arguments)


def try_arguments(net, network, arguments):
    """Whether the class took them."""
    try:
        model = seeded(network, **arguments)
    except ValueError:
        return False
    try:
        other = respecified(net, arguments)
    except archdsl.SpecError:  # A map that vanishes or does not fit shows only when it runs.
        shape = (arguments.get("in_channels", net.input_shape[0]), *net.input_shape[1:])
        with pytest.raises((RuntimeError, ValueError)):
            model(torch.randn(2, *shape))
        return False
    assert_is(model, other)
    return True


def try_random_spec(seed, tensors):
    rng, text = random.Random(seed), sized_spec(seed, tensors)
    for _ in range(20):
        try:
            net = archdsl.parse(text, **(given := any_arguments(rng)))
            break
        except archdsl.SpecError:
            continue
    else:
        return []
    network = class_of(net)
    assert_is(seeded(network), net)
    taken = []
    for _ in range(5):
        drawn = any_arguments(rng) | {"in_channels": rng.randint(1, 4)}
        names = [name for name in offered(network) if rng.random() < 0.5]
        arguments = {name: drawn[name] for name in names if drawn[name] != given.get(name)}
        taken.append(try_arguments(net, network, arguments))
    return taken


@pytest.mark.parametrize(
    "start", [0, 30, *(pytest.param(n, marks=pytest.mark.slow) for n in range(60, 3000, 30))]
)
@pytest.mark.parametrize("tensors", [False, True])
def test_random_specs_with_random_arguments(start, tensors):
    seeds = range(start, start + 30)
    taken = [each for seed in seeds for each in try_random_spec(seed, tensors)]
    assert sum(taken) > 0.6 * len(taken) > 60


def nearby(value, rng):
    if isinstance(value, tuple):
        return tuple(rng.randint(1, 3) for _ in value)
    if isinstance(value, float) or value < 3:
        return round(value * rng.choice([0.5, 0.7, 1, 2]), 6) if value != 1 else rng.choice([1, 2])
    return rng.choice([value, value // 2 + 1, value - 18 * (value > 30), 3])


@pytest.mark.parametrize("name", each_shipped_name())
def test_shipped_specs_with_random_arguments(name):
    """On the meta device, as these are large; their outputs are compared below."""
    rng, net = random.Random(name), archdsl.load(name)
    if "depth" in net.arguments and net.ir.root.layers > 600:
        net = net.set(depth=net.ir.root.arguments["depth"] % 18 + 36)
    network = class_of(net)
    defaults = {n: p.default for n, p in inspect.signature(network).parameters.items()}
    assert {"classes", "in_channels"} & {"in_channels", *net.arguments} <= defaults.keys()
    for _ in range(20):
        arguments = {key: nearby(value, rng) for key, value in defaults.items()}
        with torch.device("meta"):
            try:
                model = network(**arguments)
            except ValueError:
                continue
            assert layout(model) == layout(respecified(net, arguments).to_torch(plain=True))
        return
    pytest.fail("the class refused everything")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("resnet50", {"classes": 10, "in_channels": 1, "blocks": [1, 2, 1, 1]}),
        ("resnet20", {"depth": 8, "width": 4}),
        ("pyramidnet_a270", {"alpha": 48, "depth": 20}),
        ("pyramidnet_a270", {"alpha": 0, "depth": 14}),
        ("pyramidnet_mul_a27", {"alpha": 4.75, "depth": 20}),
        ("densenet121", {"growth": 12, "blocks": (1, 2, 3, 1), "compression": 0.7}),
        ("mobilenet_v2", {"width": 0.5, "dropout": 0.4}),
        ("mobilenet_v2", {"width": 0.25}),
        ("efficientnet_b0", {"width": 0.5, "depth": 1.2, "drop": 0.5}),
        ("convnext_tiny", {"width": 8, "blocks": (1, 1, 2, 1), "drop": 0.3}),
        ("unet", {"width": 4, "classes": 5}),
        ("wrn28_10", {"k": 1, "depth": 16}),
        ("wrn28_10", {"k": 2, "depth": 10, "dropout": 0.3}),
        ("densenet121", {"growth": 4, "blocks": (1, 2, 1, 1), "dropout": 0.2}),
        ("densenet40_k12", {"depth": 10, "dropout": 0.2}),
    ],
)
def test_the_arguments_that_people_change(name, arguments):
    net = archdsl.load(name, input=(3, 32, 32))
    assert try_arguments(net, class_of(net), arguments)


def test_defaults_are_the_values_after_variants_and_settings():
    network = class_of(archdsl.load("densenet161", classes=7, input=(1, 64, 64)))
    defaults = {n: p.default for n, p in inspect.signature(network).parameters.items()}
    assert defaults == {
        "blocks": (6, 12, 36, 24),
        "growth": 48,
        "compression": 0.5,
        "classes": 7,
        "dropout": 0,
        "in_channels": 1,
    }


def test_an_argument_that_chooses_the_structure_is_not_offered():
    assert offered(class_of(archdsl.load("resnet50"))) == ["blocks", "classes", "in_channels"]


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("pyramidnet_a270", {"depth": 111}, "depth must be 6n \\+ 2"),
        ("pyramidnet_a270", {"alpha": -9}, "pool_pad needs channels >= in_channels"),
        ("resnet18", {"classes": 0}, "classes must be whole and at least 1"),
        ("resnet18", {"blocks": (2, 2)}, "4 items"),
        ("resnet18", {"blocks": (2, 0, 2, 2)}, "blocks must be whole"),
        ("unet", {"width": 2.5}, "width must be whole"),
        ("vgg11", {"dropout": 1}, "at least 0 and below 1"),
        ("densenet121", {"dropout": 1}, "at least 0 and below 1"),
        ("densenet121", {"compression": 0.001}, "channels must be whole and at least 1: 0"),
        ("regnet_y_800mf", {"se_ratio": 0}, "regnet_block has other layers unless se_ratio != 0"),
    ],
)
def test_what_the_class_cannot_build_is_refused(name, arguments, message):
    with pytest.raises(ValueError, match=message), torch.device("meta"):
        class_of(archdsl.load(name))(**arguments)


def block_of(body, call, shape="16x8x8"):
    net = archdsl.parse(f"block b{body}\nnetwork N {{\ninput {shape}\n{call}\n}}")
    return class_of(net, "B")


def test_a_block_has_the_expression_and_not_one_that_fits_its_numbers():
    block = block_of("(width) { conv(width + 16, 3) -> conv(64, 1) }", "b(16)")(3, 4)
    assert (block.conv1.out_channels, block.conv2.out_channels) == (20, 64)


def test_fractions_are_exact_and_halves_round_up():
    body = "(share) { conv(floor(share * input.channels), 1) -> conv(round(share * 5), 1) }"
    block = block_of(body, "b(1)")
    assert block(90, 0.7).conv1.out_channels == 63
    assert block(90, 0.5).conv2.out_channels == 3


def test_a_shortcut_takes_the_branch_that_no_instance_took():
    body = "(width) { residual(shortcut = C2) { conv(width, 3) } }"
    body += "\nblock C2(channels, stride) { if channels != input.channels { conv(channels, 1) } }"
    assert isinstance(block_of(body, "b(32)")(8, 8).shortcut, nn.Identity)
    assert block_of(body, "b(16)")(8, 9).shortcut.conv1.out_channels == 9


@pytest.mark.parametrize("name", ["resnet50", "resnet50d", "resnet20", "wrn16_8", "densenet121"])
def test_a_class_does_not_repeat_the_test_that_chose_it(name):
    assert "other layers" not in archdsl.load(name).source()


@pytest.mark.parametrize(("k", "reads"), [(1, "input"), (2, "relu1")])
def test_one_class_feeds_its_shortcut_as_the_spec_says(k, reads):
    block = class_of(archdsl.load("wrn16_8"), "PreactBasic")(16, 16 * k)
    x = torch.randn(2, 16, 4, 4)
    tensors = {"input": x, "relu1": block.bn1(x).relu()}
    body = block.conv2(block.bn2(block.conv1(tensors["relu1"])).relu())
    torch.testing.assert_close(block(x), body + block.shortcut(tensors[reads]))


def test_a_call_chooses_among_the_classes_of_its_block():
    text = """block b(width, expansion) {
      if expansion != 1 { conv(expansion * width, 1) }
      conv(width, 3)
    }
    network N(expansion = 2) {
      input 3x8x8
      b(4, 1) -> b(4, expansion)
    }"""
    net = archdsl.parse(text)
    assert try_arguments(net, class_of(net), {"expansion": 1})
    assert try_arguments(net, class_of(net), {"expansion": 3})


@pytest.mark.parametrize(("compiled", "given"), [(0, 0.25), (0.5, 0), (0, 0)])
def test_a_rate_can_be_turned_on_and_off(compiled, given):
    network = class_of(archdsl.load("densenet40_k12", depth=10, dropout=compiled))
    model = seeded(network, dropout=given)
    assert [m.p for m in model.modules() if isinstance(m, nn.Dropout)] == [given] * 8
    x = torch.randn(2, 3, 32, 32)
    assert torch.equal(model(x), model(x)) == (given == 0)


@pytest.mark.parametrize("layer", ["conv(4, 3, padding = n)", "conv(4 + n, 1)", "basic(n + 3)"])
def test_a_size_may_be_zero_where_the_spec_allows_it(layer):
    net = archdsl.parse(f"network N(n = 2) {{\ninput 3x8x8\n{layer}\n}}")
    assert try_arguments(net, class_of(net), {"n": 0})


def test_instances_that_differ_only_inside_a_callee_each_get_their_class():
    text = """block b(width) { residual(shortcut = B) { conv(width, 3) } }
    network N(std = 0.5, n = 3) {
      input 3x8x8
      default conv(init = std)
      stage s: n x b(8)
    }"""
    net = archdsl.parse(text)
    assert try_arguments(net, class_of(net), {})
    assert try_arguments(net, class_of(net), {"std": 0.1, "n": 2})


def test_a_layer_that_was_left_out_is_not_left_out_for_other_arguments():
    body = "(width) { it: conv(4, 1) -> pad_channels(width) }"
    assert block_of(body, "b(5)")(3, 6)(torch.ones(1, 3, 2, 2)).shape[1] == 6
    with pytest.raises(ValueError, match="b needs width != 4"):
        block_of(body, "b(5)")(3, 4)  # There the key is `it.weight`, not `it.conv1.weight`.
    assert offered(block_of(body, "b(4)")) == ["in_channels"]
