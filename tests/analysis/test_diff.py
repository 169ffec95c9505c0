import random
from itertools import pairwise

import pytest

import archdsl
from archdsl import files
from archdsl.analysis.align import GAP, align

BASE = """
block unit(width, stride = 1) {
  residual(shortcut = B) { conv(width, 3, stride = stride) -> bn -> relu -> conv(width, 3) }
}
network Net {
  input 3x32x32
  stem: conv(16, 3) -> bn -> relu
  stage one: 3 x unit(16)
  stage two: 3 x unit(32, stride = 2)
  head: global_avg_pool -> flatten -> linear(10)
}
"""


def changes(first, second):
    first, second = (archdsl.parse(s) if isinstance(s, str) else s for s in (first, second))
    return [(c["kind"], c["where"], c["text"]) for c in first.diff(second)["changes"]]


def edited(*pairs):
    text = BASE
    for old, new in pairs:
        assert old in text
        text = text.replace(old, new)
    return text


def network(body):
    return f"network N {{\n input 8x16x16\n {body}\n}}"


UNROLLED = ("stage one: 3 x unit(16)", "unit(16) -> unit(16)\n last: unit(16)")


@pytest.mark.parametrize(
    "pairs",
    [
        [("unit", "cell"), ("width", "w"), ("Net", "Other"), ("one", "two_"), ("stem", "entry")],
        [("stage one", "stage three"), ("stage two", "stage one"), ("three", "two")],
        [(" -> ", "\n    -> "), ("input", "# A comment.\n\n input"), ("16", "2 * 8")],
        [("conv(16, 3)", "conv(16, kernel = [3, 3], padding = 1)")],
        [("stem: conv(16, 3) -> bn -> relu", "conv(16, 3)\n bn\n active: relu")],
        [("stage one: 3 x unit(16)", "stage one: 1 x unit(16)\n stage more: 2 x unit(16)")],
        [
            ("-> bn -> relu -> conv", "-> act -> conv"),
            ("network", "block act { bn -> relu }\nnetwork"),
        ],
        [UNROLLED],
    ],
)
def test_another_way_to_write_it_is_no_change(pairs):
    assert changes(BASE, edited(*pairs)) == changes(edited(*pairs), BASE) == []


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("residual { conv(8, 3) }", "add(identity, conv(8, 3))"),
        ("x: relu\n a: conv(4, 1)\n b: x -> conv(4, 3)\n concat(a, b)",
         "x: relu\n b: conv(4, 3)\n a: x -> conv(4, 1)\n concat(a, b)"),
    ],
)  # fmt: skip
def test_the_order_of_independent_parts_is_no_change(first, second):
    assert changes(network(first), network(second)) == []


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([("two: 3", "two: 4")], ("added", "two.3", "unit(width 32)")),
        ([("two: 3", "two: 300")], ("added", "two.3–299", "297 × unit")),
        ([("  stage two", "  unit(16)\n  stage two")], ("added", "unit1", "unit(width 16)")),
        ([("  head", "  stage new: 2 x unit(32)\n  head")], ("added", "new", "2 × unit")),
        ([("flatten", "flatten -> dropout(0.5)")], ("added", "head.dropout1", "dropout 0.5")),
        ([("(16, 3)", "(16, 5)")], ("changed", "stem.conv1", "conv kernel 3 → 5")),
        ([("bn -> relu\n", "bn -> gelu\n")], ("replaced", "stem.gelu1", "ReLU → GELU")),
        ([("3x32x32", "1x28x28")], ("changed", "input", "3×32×32 → 1×28×28")),
        ([UNROLLED, ("(10)", "(5)")], ("changed", "head.linear1", "linear features 10 → 5")),
    ],
)
def test_one_edit_is_one_change(pairs, expected):
    assert changes(BASE, edited(*pairs)) == [expected]
    (back,) = changes(edited(*pairs), BASE)
    assert back[0] == expected[0].replace("added", "removed")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (
            "a: relu\n b: conv(8, 3)\n c: bn\n add(c, a)",
            "a: relu\n b: conv(8, 3)\n c: bn\n add(c, b)",
        ),
        ("a: conv(4, 1)\n b: bn\n concat(a, b)", "a: conv(4, 1)\n b: bn\n concat(b, a)"),
        ("a: conv(4, 1)\n concat(a, a)", "concat(conv(4, 1), conv(4, 1))"),
        ("a: conv(4, 1)\n b: bn\n output b", "a: conv(4, 1)\n b: bn\n output b, a"),
        ("concat(relu, tanh)", "concat(relu, tanh, identity)"),
    ],
)
def test_other_wiring_is_a_change(first, second):
    assert changes(network(first), network(second))[-1][0] == "rewired"


def test_widths_that_follow_an_inserted_block_are_shown_but_not_counted():
    net = archdsl.load("densenet121")
    report = net.diff(net.set(blocks=[6, 13, 24, 16]))
    assert [change["kind"] for change in report["changes"]] == ["added"]
    assert "follows  conv width 256 → 272" in str(report)
    assert [row["status"] for row in report.rows[:5]] == ["same"] * 3 + ["changed", "resized"]
    assert len(net.diff(net.set(compression=0.25))["changes"]) == 3


def test_the_same_edit_in_every_block_is_one_change_a_stage():
    net = archdsl.load("resnet50")
    found = changes(net, net.set(relu="gelu"))
    assert len(found) == 5
    assert found[2] == ("replaced", "layer2.0–3.{gelu1, gelu2, gelu3}", "ReLU → GELU")
    found = changes(archdsl.load("resnet34"), net)
    assert {(kind, text) for kind, _, text in found} == {("replaced", "basic → bottleneck")}


def test_v1_against_torchvisions_resnet50():
    report = archdsl.load("resnet50_v1").diff(archdsl.load("resnet50"))
    assert (report["params_change"], report["macs_change"]) == (0, 231_211_008)
    assert {c["text"] for c in report["changes"]} == {"conv stride 2 → 1", "conv stride 1 → 2"}


def test_stages_add_up_for_any_two_shipped_specs():
    names = [name for name in files.shipped_names() if name[-4:] not in ("1001", "1202")]
    random.Random(0).shuffle(names)
    nets = [archdsl.load(name) for name in names[:16]]
    for a, b in zip(nets, nets[1:] + nets[:1], strict=True):
        report = a.diff(b)
        assert report["changes"] and not a.diff(a.set())["changes"]
        for key, total in (("params_a", a.params), ("params_b", b.params), ("macs_b", b.macs)):
            assert sum(row[key] for row in report.rows) == total


@pytest.mark.parametrize("seed", range(60))
def test_random_grouping_neither_hides_nor_invents_a_change(seed):
    rng = random.Random(seed)
    layers = [
        "conv(8, 1)",
        "conv(8, 3)",
        "bn",
        "relu",
        "residual { conv(8, 3) }",
        "dense { bn } -> conv(8, 1)",
    ]
    steps = rng.choices(layers, k=12)

    def grouped(steps):
        cuts = [0, *sorted(rng.sample(range(1, len(steps)), 3)), len(steps)]
        forms = ["g{}: {}", "stage s{}: 1 x {}", "{1}"]
        runs = [" -> ".join(steps[a:b]) for a, b in pairwise(cuts)]
        return network("\n".join(rng.choice(forms).format(*run) for run in enumerate(runs)))

    assert changes(grouped(steps), grouped(steps)) == []
    place = rng.randrange(len(steps))
    assert changes(grouped(steps), grouped([*steps[:place], "tanh", *steps[place:]]))


@pytest.mark.parametrize("size", [5, 500])
def test_alignment_finds_scattered_insertions(size):
    left = list(range(size))
    right = [-1, *left[: size // 2], -2, -3, *left[size // 2 : -1]]
    pairs = align(
        size, len(right), lambda i, j: i == right[j], lambda i, j: 0 if i == right[j] else 3 * GAP
    )
    assert [j for _, j in pairs if j is not None] == list(range(len(right)))
    assert [right[j] for i, j in pairs if i is None] == [-1, -2, -3]
    assert [i for i, j in pairs if j is None] == [size - 1]


def test_blocks_nested_as_deep_as_the_language_allows():
    net = archdsl.parse(
        "block nest(n, k) {\n if n > 0 { relu -> nest(n - 1, k) } else { conv(8, k) }\n}\n"
        "network N(k = 1) {\n input 8x4x4\n nest(95, k)\n}"
    )
    assert [text for _, _, text in changes(net, net.set(k=3))] == ["conv kernel 1 → 3"]
    with pytest.raises(archdsl.ArchError, match="needs another network"):
        net.diff("resnet50")


def test_which_layers_share_their_weights_is_a_change():
    def shares(order):
        return network(f"shared a = conv(8, 3)\n shared b = conv(8, 3)\n {order}")

    assert changes(shares("a -> b -> a"), shares("b -> a -> b")) == []
    ((kind, _, text),) = changes(shares("a -> b -> a"), shares("a -> b -> b"))
    assert (kind, text) == ("rewired", "shares other weights")


def test_the_kind_of_an_input_is_a_change():
    first, second = (f"network N {{\n input {s}\n relu\n}}" for s in ("4x8", "tokens(4, 8)"))
    assert changes(first, second) == [("changed", "input", "4×8 → 4×8 tokens")]


def test_starting_weights_are_shown_but_are_no_change():
    report = archdsl.load("resnet18").diff(archdsl.load("resnet18", zero_init=True))
    assert report["changes"] == []
    assert "starts layer1.0–1.bn2: bn init 1 → 0" in report["rows"][1]["changes"]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("a: relu\n b: tanh -> drop_path(0)", "relu -> tanh", True),
        ("a: relu\n b: tanh -> drop_path(0.1)", "relu -> tanh", False),
        ("drop_path(0.00909090880304575)", "a: drop_path(0.1 / 11)", True),
        ("drop_path(0.0091)", "a: drop_path(0.1 / 11)", False),
        ("add(add(relu, tanh), identity)", "add(identity, tanh, relu)", True),
        ("concat(concat(relu, tanh), identity)", "concat(relu, tanh, identity)", True),
        ("concat(concat(relu, tanh), identity)", "concat(tanh, relu, identity)", False),
        ("tokens -> linear(4)", 'rearrange("b c h w -> b (h w) c") -> linear(4)', True),
        ("tokens -> linear(4)", 'rearrange("b c h w -> b (w h) c") -> linear(4)', False),
        ("softmax -> tokens", "tokens -> softmax", True),
        ("softmax -> tokens", "tokens -> transpose -> softmax -> transpose", False),
        ("add(relu, tanh) -> grid", "add(relu -> grid, tanh -> grid)", True),
        ("add(relu, tanh)", 'add(relu, tanh -> rearrange("b c h w -> b c w h"))', False),
        ("shared c = conv(8, 1)\n c -> relu -> c", "conv(8, 1) -> relu -> conv(8, 1)", False),
    ],
)
def test_one_network_in_other_words_is_no_change(first, second, same):
    assert (changes(network(first), network(second)) == []) == same
