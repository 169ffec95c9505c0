"""Which helpers the graph's patterns call for."""

import pytest

import archdsl

DENSE = "block mine(k) { concat(identity, bn -> relu -> conv(k, 3) -> silu) }\n"


def classes(body, blocks=""):
    """The generated file, without the helpers that are pasted into it."""
    text = f"{blocks}network N {{\ninput 8x8x8\n{body}\n}}"
    return archdsl.parse(text).source().partition("# Helpers")[0]


def test_a_residual_block_has_a_line_for_each_convolution():
    source = classes("stage a: 2 x bottleneck(4)")
    assert "out = fuse(out, self.bn1, F.relu, self.conv2)" in source
    assert "return fuse_add(out, self.bn3, skip=x, shortcut=self.shortcut, relu=True)" in source


def test_a_users_dense_block_shares_a_buffer_in_a_stage_or_a_loop():
    source = classes("stage a: 3 x mine(4)", DENSE)
    assert "read_features(x, self.bn1, F.relu, self.conv1)" in source
    assert "DenseSequential(" in source
    assert "fuse_dense(x, self.mine1, self.mine2)" in classes("for k in [2, 3] { mine(k) }", DENSE)


@pytest.mark.parametrize(
    "body",
    [
        "concat(bn -> relu -> conv(4, 3), identity)",
        "concat(identity, relu -> conv(4, 3))",
        "concat(identity, add(bn -> conv(8, 3), conv(8, 1)))",
        "concat(identity, bn -> add(conv(8, 3), conv(8, 1)))",
        "concat(identity, bn -> conv(4, 3)) -> relu",
    ],
)
def test_other_concatenations_do_not(body):
    assert "_features" not in classes("stage a: 3 x other", f"block other {{ {body} }}\n")


def test_a_tensor_with_a_second_reader_ends_a_call():
    source = classes("conv(8, 3) -> bn\nadd(relu -> conv(8, 1), tanh)")
    assert "fuse(x, self.conv1, self.bn1)" in source


def test_helpers_are_pasted_only_where_used():
    assert "def fuse(" not in archdsl.load("lenet5").source()
    assert "def fuse(" not in archdsl.load("resnet20").source(plain=True)
    assert "class _Features" not in archdsl.load("resnet20").source()


@pytest.mark.parametrize(
    ("spec", "arguments", "aligned"),
    [
        ("pyramidnet_a48", {}, True),
        ("pyramidnet_a48", {"alpha": 270, "shortcut": "A_both"}, False),
        ("pyramidnet_a48", {"relu": "sigmoid"}, False),
        ("densenet_bc100_k12", {}, False),
        ("resnet20", {}, False),
    ],
)
def test_channels_are_aligned_only_where_zeros_stay_zeros(spec, arguments, aligned):
    last = archdsl.load(spec, **arguments).source().splitlines()[-1]
    assert ("= _replayed_aligned(" if aligned else "= _replayed(") in last
