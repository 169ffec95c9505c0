"""The labels that loops make, reached as lists."""

import pytest
import torch

import archdsl


def network(body, before=""):
    return archdsl.parse(f"{before}\nnetwork N {{\ninput 4x8x8\n{body}\n}}")


def reads(net):
    """What the last layer reads."""
    return list(net.graph.nodes(data=True))[-1][1]["inputs"]


def test_a_loop_leaves_its_labels_as_a_list():
    loop = "for w in [2, 3, 5] { level: conv(w, 1) }\n"
    assert reads(network(loop + "concat(level)")) == ("level1", "level2", "level3")
    assert reads(network(loop + "concat(reversed(level))")) == ("level3", "level2", "level1")
    net = network(loop + "concat(level[0], level[-1]) -> conv(len(level), 1)")
    assert net.output_shape == (3, 8, 8)


def test_the_list_holds_all_that_nested_and_later_loops_gave_in_running_order():
    body = """
    for a in range(2) {
      for b in range(2) { skip: conv(1, 1) }
      if a == 0 { skip: conv(1, 1) }
    }
    for c in range(0) { never: relu }
    for c in range(1) { skip: conv(1, 1) }
    concat(skip + never)"""
    names = ("skip1_1", "skip1_2", "skip1", "skip2_1", "skip2_2", "skip1_3")
    assert reads(network(body)) == names


def test_a_pass_sees_the_labels_of_those_before_it():
    net = network("for k in range(3) { part: concat([input] + part) -> conv(2, 1) }")
    assert net.graph.nodes["part3.concat1"]["inputs"] == ("input", "part1", "part2.conv1")


def test_any_other_meaning_of_the_name_comes_first_except_where_only_a_list_will_do():
    block, loop = "block down { conv(2, 1) }", "for k in range(2) { down: relu -> conv(3, 1) }\n"
    assert network(loop + "down", block).output_shape == (2, 8, 8)
    net = network(loop + "concat([d for d in down]) -> conv(len(down) + 5, 1)", block)
    assert net.output_shape == (7, 8, 8)


@pytest.mark.parametrize("depth", [1, 2, 5])
def test_the_depth_of_the_unet_is_an_argument(depth):
    net = archdsl.load("unet", depth=depth, width=2, input="3x32x32")
    model = net.to_torch(plain=True)
    downs, ups = ([f"{side}{k + 1}" for k in range(depth)] for side in ("down", "up"))
    assert [name for name, _ in model.named_children()] == [*downs, "bottom", *ups[::-1], "head"]
    assert model(torch.randn(1, 3, 32, 32)).shape == (1, 2, 32, 32)
