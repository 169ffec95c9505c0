"""What a figure says."""

from fractions import Fraction

import pytest
from support.figures import elements, faults, size, texts

import archdsl
from archdsl.backends.figure import draw, draw_profile, views
from archdsl.backends.figure.captions import progression
from archdsl.backends.figure.profile import levels


def network(body, blocks=""):
    return archdsl.parse(f"{blocks}\nnetwork N {{\ninput 4x16x16\n{body}\n}}").ir


def words(name, **options):
    return texts(draw(archdsl.load(name).ir, **options))


def cells(diagram):
    return [cell.text for box in diagram.boxes for row in box.rows for cell in row.cells]


def test_the_backbone_is_the_table_of_the_paper():
    figure = views.folded(archdsl.load("resnet50").ir)
    stages = [box for box in figure.backbone.boxes if box.title.startswith("layer")]
    assert [box.rows[0].times for box in stages] == [3, 4, 6, 3]
    assert [box.tail for box in stages] == ["256×56×56", "512×28×28", "1024×14×14", "2048×7×7"]
    assert [box.aside.split()[0] for box in stages] == ["216K", "1.22M", "7.10M", "15.0M"]
    assert stages[1].rows[0].notes == ("width = 128", "stride = 2, then 1")
    assert figure.subtitle == "depth 50 · 25.6M parameters · 4.09G MACs"


def test_each_wiring_is_drawn_once_in_terms_of_its_arguments():
    first, later = views.folded(archdsl.load("resnet50").ir).panels
    assert [text for text in cells(first.diagram) if "conv" in text] == [
        "1×1 conv, width",
        "3×3 conv, width, /stride",
        "1×1 conv, 4·width",
        "1×1 conv, 4·width, /stride",
    ]
    assert first.usage == "first block of layer1 to layer4"
    assert later.usage == "later blocks of layer1 to layer4"
    assert {wire.style for wire in first.diagram.wires} == {"", "reshaping"}
    assert {wire.style for wire in later.diagram.wires} == {"", "shortcut"}


def test_no_two_things_share_a_symbol():
    block = "block b(kernel, k, C) { residual(shortcut = B) { conv(k, kernel) -> conv(C, 1) } }"
    svg = draw(network("b(3, 7, 9) -> b(5, 11, 13)", block))
    assert {"kernel×kernel conv, k", "1×1 conv, C'", "C channels"} <= set(texts(svg))


def test_only_shortcuts_that_change_shape_are_dashed():
    def dashed(body):
        return sum("stroke-dasharray" in p.attrib for p in elements(draw(network(body)), "path"))

    assert dashed("basic(4)") == dashed("basic(4, shortcut = C)") == 0
    assert dashed("basic(8)") == dashed("basic(4, stride = 2)") == 3  # Two, and the legend's.


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("pyramidnet_a270", ["width = 21 → 106, +5 a block", "×18", "zero-pad to width"]),
        ("pyramidnet_mul_a27", ["width = 17 → 48, ×1.06 a block"]),
        ("pyramidnet_mul_a4_75", ["width = 16 → 27, ×1.03 a block"]),
        ("densenet121", ["64 → 256 channels, +32 a block", "C + 32 channels"]),
        ("seresnet50", ["squeeze_excite", "1×1 conv, C/16"]),
        ("convnext_tiny", ["7×7 depthwise, width", "drop path (drop)"]),
        ("mobilenet_v3_large", ["ReLU or Hardswish", "k×k depthwise, hidden, /stride"]),
        ("capsnet_decoder", ["routing, 10×16, 3 iterations", "label", "reconstruction"]),
        ("vgg16", ["3×3 conv, 512", "×3"]),
    ],
)
def test_what_makes_a_family(name, expected):
    assert set(expected) <= set(words(name))


def test_branches_stand_side_by_side_in_their_order():
    found = {t.text: t for t in elements(draw(archdsl.load("googlenet").ir), "text")}
    row = [found[f"1×1 conv, {name}"] for name in ("ones", "reduce3", "reduce5")]
    assert len({text.get("y") for text in row}) == 1
    assert row == sorted(row, key=lambda text: float(text.get("x")))


def test_nested_skips_make_a_u():
    svg = draw(archdsl.load("unet").ir)
    at = {t.text: (float(t.get("x")), float(t.get("y"))) for t in elements(svg, "text")}
    assert at["down1"][0] < at["bottom"][0] < at["up1"][0]
    assert at["down1"][1] < at["down4"][1] < at["bottom"][1] > at["up4"][1] > at["up1"][1]


def test_expand_draws_every_layer_and_stage_only_its_own():
    everything = words("resnet50", expand=True)
    assert sum(" conv, " in text for text in everything) == everything.count("BN") == 53
    stage = words("resnet50", stage="layer2")
    assert sum(" conv, " in text for text in stage) == 13
    assert {"layer2.0", "layer2.3", "256×56×56"} <= set(stage)
    assert sum(" conv, " in text for text in words("resnet50", stage="layer2.1")) == 3


@pytest.mark.parametrize(
    ("stage", "message"),
    [("layr2", "did you mean `layer2`"), ("layer2.9", "layer2.3"), ("stem.bn1", "single layer")],
)
def test_a_wrong_stage_is_explained(stage, message):
    with pytest.raises(archdsl.ArchError, match=message):
        words("resnet50", stage=stage)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("for i in range(300) { conv(4, 3) -> bn -> relu }", "×300"),
        ("for i in range(300) { residual { conv(4, 3) -> relu } }", "×300"),
        ("for i in range(300) { basic(4) }", "×300"),
        ("for i in range(300) { layer: conv(5 + i, 3) -> relu }", "… 298 more …"),
        ("for i in range(100) { stage part: 2 x basic(4) }", "×200"),
        ("stage s: 300 x conv(4, 3)", "×300"),
        ("add([conv(2, 1) -> relu -> conv(4, 3) for i in range(32)])", "… 30 more …"),
        ("halves(12)", "depth = 0"),
        ("identity", "output"),
    ],
)
def test_what_is_written_out_folds_to_one_page(body, expected):
    halves = """block halves(depth) {
      conv(4, 1) if depth == 0 else add(halves(depth - 1), halves(depth - 1))
    }"""
    svg = draw(network(body, halves))
    assert expected in texts(svg)
    assert max(size(svg)) < 800
    assert faults(svg) == []


def test_a_run_that_is_read_from_outside_is_not_folded():
    body = "\n".join(f"t{i}: conv(4, 1)" for i in range(60)) + "\nadd(identity, t29)"
    diagram = views.folded(network(body)).backbone
    assert [box.title for box in diagram.boxes[1:-1]] == ["t0 … t29", "t30 … t59", "+"]
    assert [(w.source, w.target) for w in diagram.wires if w.target == 3] == [(2, 3), (1, 3)]


def test_different_blocks_are_never_counted_as_one():
    body = "for i in range(30) {\nstage a: 2 x basic(4)\nstage b: 3 x bottleneck(1)\n}"
    repeat, *_ = views.folded(network(body)).panels
    rows = [row for box in repeat.diagram.boxes for row in box.rows]
    assert [(row.cells[0].text, row.times) for row in rows] == [("basic", 2), ("bottleneck", 3)]


def test_figures_past_the_limits_are_refused():
    deep = archdsl.load("resnet20", depth=6002)
    assert "×1000" in texts(draw(deep.ir))
    for kind in ("svg", "html"):
        with pytest.raises(archdsl.ArchError, match="limit of 10,000"):
            draw(deep.ir, kind, expand=True)
    with pytest.raises(archdsl.ArchError, match="limit of 100,000"):
        draw(network("s: relu\nfor i in range(350) { add(relu, s) }"))


@pytest.mark.parametrize(
    ("width", "expected"),
    [
        ("4 * w", "4w"),
        ("w + 8", "w + 8"),
        ("floor(w / 8)", "w/8"),
        ("floor(w / 5)", "floor(w/5)"),
        ("w * t", "t·w"),
        ("input.channels + w / 2", "(2C + w)/2"),
        ("max(2, w // 16)", "max(2, floor(w/16))"),
        ("divisible(w * 1.1)", "divisible(11w/10)"),
        ("7 if t > 1 else 3", "3|7"),
    ],
)
def test_a_caption_has_the_formula_of_the_spec(width, expected):
    block = f"block b(w, t) {{ residual(shortcut = C) {{ conv({width}, 3) }} }}"
    assert f"3×3 conv, {expected}" in texts(draw(network("b(8, 1) -> b(16, 6) -> b(56, 2)", block)))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([4, 4], "a = 4"),
        ([2, 1, 1], "a = 2, then 1"),
        ([30, 20, 10], "a = 30 → 10, −10 a block"),
        ([10, 20, 40, 80], "a = 10 → 80, ×2.00 a block"),
        ([1, 2, 50, 51], "a = 1 → 51"),
        ([1, 2, 1, 2], "a = 1, 2, 1, 2"),
        ([Fraction(0), Fraction(1, 20), Fraction(1, 10)], "a = 0 → 0.1"),
        ([True, True], "a"),
        ([False, False], None),
        ([(1, 3), (1, 3)], "a = [1, 3]"),
    ],
)
def test_how_an_argument_runs(values, expected):
    assert progression("a", values) == expected


def test_a_profile_follows_the_widening_rule():
    additive = levels(archdsl.load("pyramidnet_a270").ir)
    assert [level[:2] for level in additive] == [(1 + 2 * k, 16 + 5 * k) for k in range(55)]
    assert [level.depth for level in additive if level.resized] == [39, 75]
    assert {level.channels for level in levels(archdsl.load("resnet110").ir)} == {16, 32, 64}
    vectors = archdsl.parse("network M {\ninput [9]\nlinear(5) -> relu -> linear(2)\n}")
    assert [level[:2] for level in levels(vectors.ir)] == [(1, 5), (2, 2)]


@pytest.mark.parametrize("theme", ["light", "print"])
def test_no_two_curves_look_alike(theme):
    net = archdsl.load("resnet20")
    svg = draw_profile({f"depth {d}": net.set(depth=d).ir for d in range(8, 92, 6)}, theme=theme)
    curves = [p for p in elements(svg, "path") if float(p.get("stroke-width")) > 0.8]
    looks = {tuple(p.get(f"stroke{part}") for part in ("", "-width", "-dasharray")) for p in curves}
    assert len(looks) == 14
    assert faults(svg) == []


def test_a_profile_needs_weights():
    with pytest.raises(archdsl.ArchError, match="no layer with weights"):
        draw_profile({"bare": network("relu")})


def test_shared_weights_are_named_at_each_use():
    graph = network("shared edge = conv(4, 3)\na: edge -> relu\nb: conv(4, 1)\nc: edge")
    assert texts(draw(graph)).count("shared: edge") == 2
    assert texts(draw(graph, expand=True)).count("shared: edge") == 2


def test_attention_is_opened_with_its_query_key_and_value():
    _, attention = views.folded(archdsl.load("vit_b_16").ir).panels
    assert [text.split(":")[0] for text in cells(attention.diagram)] == [
        *("query", "key", "value", "attention, 12 heads", "output")
    ]


def test_each_operator_has_a_sign_of_its_own():
    def marks(operator):
        svg = draw(network(f"a: conv(4, 1)\nb: conv(4, 1)\n(a {operator} b) * parameter([4])"))
        assert faults(svg) == []
        return svg

    assert len({marks(operator) for operator in "+-*/"}) == 4
