"""Several streams, against the same networks written by hand."""

import pytest
import torch
import torch.nn.functional as F

import archdsl


def network(body, before=""):
    return archdsl.parse(f"{before}\nnetwork N {{\ninput 4x8x8\n{body}\n}}")


def test_a_block_takes_and_gives_a_list():
    cross = "block cross {\ninput[0] -> conv(4, 1)\n[add(identity, input[1]), input[0]]\n}"
    model = network("[relu, tanh]\nstage both: 2 x cross", cross).to_torch(plain=True)
    x = torch.randn(2, 4, 8, 8)
    a, b = x.relu(), x.tanh()
    assert [y.shape for y in model.both[0]([a, b])] == [x.shape] * 2
    for unit in model.both:
        a, b = unit.conv1(a) + b, a
    torch.testing.assert_close(model(x), (a, b))


def test_streams_keep_their_own_strides_and_run_at_other_sizes():
    body = "levels: [identity, max_pool(2), max_pool(4)]\n"
    net = network(body + "[x -> upsample(x.stride) for x in levels] -> concat")
    assert [feature.stride for feature in net.features] == [1, 2, 4]
    x = torch.randn(1, 4, 12, 20)
    parts = [F.interpolate(F.max_pool2d(x, k), scale_factor=k) for k in (1, 2, 4)]
    torch.testing.assert_close(net.to_torch()(x), torch.cat(parts, 1))


def test_a_rule_reaches_the_units_of_a_stage_on_streams():
    body = "[relu, tanh]\nwiden additive(6) { stage wide: 3 x grow }"
    state = network(body, "block grow(width) { each { conv(width, 1) } }").to_torch().state_dict()
    assert [len(state[f"wide.{k}.streams1.1.bias"]) for k in range(3)] == [6, 8, 10]


def test_labels_inside_a_block_on_streams_are_reached():
    mix = "block mix {\nown: each { conv(2, 1) }\nall: add\n[all, all -> relu]\n}"
    net = network("[relu, tanh]\nmixed: mix\noutput mixed.own, mixed.all", mix)
    one, two, total = net.to_torch()(torch.randn(1, 4, 8, 8))
    torch.testing.assert_close(one + two, total)


@pytest.mark.parametrize(("label", "count"), [("stage3", 3), ("stage3[1]", 1), ("stage4[3]", 1)])
def test_a_backbone_ends_at_streams_and_keeps_their_keys(label, count):
    net = archdsl.load("hrnet_w18", modules=[1, 2, 1], units=1, width=4, input="3x32x32")
    with torch.device("meta"):
        whole, cut = (each.to_torch().state_dict() for each in (net, net.backbone(label)))
    assert len(net.backbone(label).ir.output_shapes) == count and cut.keys() < whole.keys()


def test_a_networks_input_line_needs_no_space():
    assert archdsl.parse("network N {\ninput[5]\nlinear(2)\n}").params == 12


@pytest.mark.parametrize(
    ("source", "a", "b"),
    [("parameter(2, init = 3)", 3, 3), ("constant([2, 5])", 2, 5), ("indices(2)", 0, 1)],
)
def test_a_block_on_streams_has_tensors_of_its_own(source, a, b):
    terms = "input[0] * (w -> channel_slice(0, 1)) + input[1] * (w -> channel_slice(1, 2))"
    net = network("[relu, tanh] -> mix", f"block mix {{\nw: {source}\n{terms}\n}}")
    x = torch.randn(2, 4, 8, 8)
    torch.testing.assert_close(net.to_torch()(x), a * x.relu() + b * x.tanh())
