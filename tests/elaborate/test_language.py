"""What specs mean, read off their graphs."""

from fractions import Fraction

import networkx as nx
import pytest

import archdsl
from archdsl import files
from archdsl.elaborate.program import library
from archdsl.syntax.parser import parse_file

UNIT = "block unit(width, stride = 1) { conv(width, 3, stride = stride) }"


def build(body, before="", **arguments):
    return archdsl.parse(f"{before}\nnetwork N {{\ninput 4x8x8\n{body}\n}}", **arguments)


def options(net, name, op="conv"):
    return [data["options"][name] for _, data in net.graph.nodes(data=True) if data["op"] == op]


def ops(net):
    return [op for _, op in net.graph.nodes(data="op")][1:]


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("0.7 * 90", 63),
        ("round(2.5) + round(3.5)", 7),
        ("floor(64 ** (1 / 3))", 4),
        ("7 // 2 + 7 % 2 + 2 ** 3 ** 0", 6),
        ("10 + -2 ** 2", 6),
        ("1e3 * 1e-2", 10),
        ("round(72 / 4, 8) + ceil(17, 8) + floor(17, 8)", 56),
        ("max(1, min([5, 9])) + sum([1, 2]) + abs(-1)", 9),
        ("([1, 2] + [3])[-1] + (3x5x7)[1]", 8),
        ("len([i for i in range(2, 10) if i % 2 == 0])", 4),
        ("1 if 2 > 3 or not (true and 1 != 1) else 2", 1),
        ("2 if false and 1 / 0 > 0 else 3", 3),
        ("round(log(8) / log(2))", 3),
        ("input.channels + input.rows + input.shape[2]", 20),
        ("twice(3) + plus(1)(2) + factorial(4)", 33),
        ("1 if conv(3) == conv(3) and A != B and true != 1 else 2", 1),
    ],
)
def test_values(expression, value):
    functions = "let twice(a) = 2 * a\nlet plus(a, b) = a + b\n"
    functions += "let factorial(n) = 1 if n == 0 else n * factorial(n - 1)"
    assert build(f"conv({expression}, 1)", functions).output_shape[0] == value


def test_python_arguments_are_read_exactly():
    text = "network N(share = 1, sizes = [1]) {\ninput 1x4x4\nconv(share * 90 + sizes[0], 1)\n}"
    for share in (0.7, "0.7", "7 / 10", Fraction(7, 10)):
        assert archdsl.parse(text, share=share, sizes=(2,)).output_shape == (65, 4, 4)
    for bad in (float("nan"), None, object()):
        with pytest.raises(archdsl.SpecError, match="`share` must be"):
            archdsl.parse(text, share=bad)


def test_a_statement_goes_on_over_arrows_and_brackets():
    net = build(
        "conv(\n8,\n3,\n) ->\n\n# why\nbn\n  # why\n  -> relu\nif false {\n}\nelse { tanh }"
    )
    assert ops(net) == ["conv", "bn", "relu", "tanh"]


def test_keywords_are_free_as_names():
    text = "block b(block, x, default) { stage stage: x x block(default) }"
    net = build("output: b(unit, 2, 5)\nfor: relu\nstage x: 2 × unit(3)", f"{UNIT}\n{text}")
    assert options(net, "width") == [5, 5, 3, 3]


@pytest.mark.parametrize(
    "stage",
    [
        "stage s: 3 x unit(8, stride = 2)",
        "stage s: 3 x unit(8, 2)",
        "default unit(stride = 2)\nstage s: 3 x unit(8)",
        "let down = unit(stride = 2)\nstage s: 3 x down(8)",
        "stage s: 3 x conv(8, 3, stride = 2)",
    ],
)
def test_a_stride_goes_to_the_first_block_however_it_is_bound(stage):
    assert options(build(stage, UNIT), "stride") == [(2, 2), (1, 1), (1, 1)]


def test_a_block_with_an_index_parameter_is_numbered():
    net = build("stage s: 3 x b", "block b(index) { conv(index + 1, 1) }")
    assert options(net, "width") == [1, 2, 3]


def test_widening_runs_across_stages_loops_and_branches_and_rounds_halves_up():
    body = """widen additive(2) {
      let n = 1
      for s in [1, 2] { stage a: n x unit(stride = s) }
      if n == 1 { stage b: 2 x unit } else { stage b: 9 x unit }
    }"""
    assert options(build(body, UNIT), "width") == [5, 5, 6, 6]


def test_a_users_own_rules_nest():
    before = """let square(start, k, n) = start + k ** 2
    block b(width, drop) { conv(width, 1) -> drop_path(drop) }"""
    net = build("widen square { schedule drop = ramp(0.2) { stage s: 3 x b } }", before)
    assert options(net, "width") == [5, 8, 13]
    assert options(net, "p", "drop_path") == [0, 0.1, 0.2]


def test_inner_defaults_beat_outer_ones_and_explicit_arguments_beat_both():
    before = """block plain { conv(1) }
    block own { default conv(kernel = 5)
      conv(2) -> conv(3, 7) }"""
    net = build("default conv(kernel = 3)\nplain -> own -> conv(4)", before)
    assert [k for k, _ in options(net, "kernel")] == [3, 5, 7, 3]


@pytest.mark.parametrize("call", ["b(conv(2, 1))", "b(conv(2, 1) -> relu)", "b { conv(2, 1) }"])
@pytest.mark.parametrize("use", ["body", "stage s: 1 x body"])
def test_what_is_passed_keeps_the_defaults_of_where_it_was_written(call, use):
    before = f"block b(body) {{\ndefault conv(bias = false)\n{use}\nconv(2, 1)\n}}"
    assert options(build(call, before), "bias") == [True, False]


def test_a_default_reaches_a_block_that_was_passed_with_arguments():
    before = f"{UNIT}\nblock b(u) {{\ndefault u(stride = 2)\nu\n}}"
    assert options(build("b(unit(8))", before), "stride") == [(2, 2)]


def test_arguments_bind_in_steps_and_each_use_makes_fresh_weights():
    net = build("let c = conv(kernel = 3)\nlet d = c(5)\nd -> d -> d(width = 6)")
    assert options(net, "width") == [5, 5, 6]
    assert net.params == (4 * 9 + 1) * 5 + (5 * 9 + 1) * 5 + (5 * 9 + 1) * 6


def test_a_call_skips_names_that_hold_data():
    net = build("b(0.5, true)", "block b(dropout, relu) { dropout(dropout) -> relu }")
    assert ops(net) == ["dropout", "relu"]


def test_a_files_own_definitions_and_labels_shadow_the_library():
    assert ops(build("basic(3)", "block basic(n) { tanh }")) == ["tanh"]
    assert ops(build("basic: tanh\nrelu\nadd(identity, basic)")) == ["tanh", "relu", "add"]


def test_a_body_sees_names_as_they_were_where_it_stands():
    before = "let w = 2\nblock b(body) { body }"
    net = build("let later = b { conv(w, 1) }\nlet w = 3\nlater", before)
    assert options(net, "width") == [2]


def test_labels_resume_and_pass_into_recursive_blocks():
    before = """block up(n, skip) {
      if n > 0 { concat(identity, skip) -> up(n - 1, skip) }
    }"""
    net = build(
        "a: conv(3, 1)\nb: conv(5, 1)\nup(2, a)\nc: up(1, b)\nd: a -> relu\noutput c, d", before
    )
    assert net.output_shape == ((16, 8, 8), (3, 8, 8))
    assert nx.is_directed_acyclic_graph(net.graph)
    assert list(net.graph.predecessors("d")) == ["a"]


def test_equal_calls_on_different_tensors_are_not_confused():
    net = build("a: tanh\nb(a)\nb(a)", "block b(other) { add(relu, other) }")
    assert net.graph.nodes["b2.add1"]["inputs"] == ("b2.relu1", "a")


def test_labels_in_a_loop_are_numbered():
    net = build("for w in [2, 3] { stage layer: 1 x unit(w) }", UNIT)
    assert list(net.graph)[1:] == ["layer1.0.conv1", "layer2.0.conv1"]


def test_a_label_keeps_its_name_beside_unlabelled_layers():
    assert options(build("conv(2, 1)\nconv1: conv(3, 1)"), "width") == [2, 3]
    assert list(build("conv(2, 1)\nconv1: conv(3, 1)").graph) == ["input", "conv2", "conv1"]


def test_a_residual_hands_over_the_stride_of_its_layers_not_of_its_sizes():
    net = build("residual(shortcut = B) { conv(4, 3, stride = 2) }", input="4x1x1")
    assert options(net, "stride") == [(2, 2), (2, 2)]


def test_a_user_can_write_a_residual():
    before = """block mine(body, shortcut) {
      main: body
      add(main, input -> shortcut(main.channels, main.stride))
    }"""
    body = "{ conv(8, 3, stride = 2) }"
    ours, theirs = (
        build(f"max_pool(2)\nmine(B) {body}", before),
        build(f"max_pool(2)\nresidual(B) {body}"),
    )
    assert (ops(ours), ours.macs) == (ops(theirs), theirs.macs)


@pytest.mark.parametrize(
    ("shortcut", "same", "changed"),
    [
        ("A", ["add"], ["subsample", "pad_channels", "add"]),
        ("B", ["add"], ["conv", "bn", "add"]),
        ("C", ["conv", "bn", "add"], ["conv", "bn", "add"]),
        ("pool_pad", ["add"], ["avg_pool", "pad_channels", "add"]),
        ("none", [], []),
    ],
)
def test_shortcuts(shortcut, same, changed):
    assert ops(build(f"residual({shortcut}) {{ conv(4, 3) }}"))[1:] == same
    assert ops(build(f"residual({shortcut}) {{ conv(6, 3, 2) }}", input="4x7x7"))[1:] == changed


def test_a_network_is_a_block_and_what_reaches_no_output_is_left_out():
    net = build(
        "body: ResNet\ntop: body.layer2 -> conv(1, 1, bias = false)",
        "use resnet50",
        input="3x64x64",
    )
    whole = archdsl.load("resnet50").graph.nodes(data="params")
    kept = sum(n for name, n in whole if name.startswith(("stem", "layer1", "layer2")))
    assert (net.params, net.output_shape, net.warnings) == (kept + 512, (1, 8, 8), ())


def test_one_line_swaps_an_activation_or_a_norm_everywhere():
    body = "let later = bn(init = 0) -> relu\nconv(4, 1) -> relu -> later"
    net = build(body, relu="gelu", bn="group_norm(2)")
    assert ops(net) == ["conv", "gelu", "group_norm", "gelu"]
    assert options(net, "init", "group_norm") == [0]
    net = build("b -> relu", "block b {\nreplace relu = relu -> dropout(0.1)\nrelu\n}")
    assert ops(net) == ["relu", "dropout", "relu"]


def test_use_is_relative_and_transitive_and_set_is_read_in_the_variants_file(tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/sizes.arch").write_text("let wide = 7\n")
    (tmp_path / "lib/base.arch").write_text(
        'use "sizes.arch"\nnetwork Base(a = 1, b = 2) {\ninput 1x4x4\nconv(a + b, 1)\n}'
    )
    spec = tmp_path / "top.arch"
    spec.write_text(
        'use "lib/base.arch"\nuse "lib/sizes.arch"\nlet mine = 100\n'
        "network Base = Base(a = wide, input = 2x3x3)"
    )
    assert archdsl.load(spec).output_shape == (9, 3, 3)
    assert archdsl.load(spec, a="mine", input=(1, 5, 5)).output_shape == (102, 5, 5)


def test_a_name_from_two_files_is_an_error_only_when_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        (tmp_path / f"{name}.arch").write_text("block same_name { relu }")
    both = 'use "a.arch"\nuse "b.arch"'
    assert ops(build("tanh", both)) == ["tanh"]
    with pytest.raises(archdsl.SpecError, match=r"defined in a\.arch and b\.arch"):
        build("same_name", both)


def test_a_backbone_returns_its_stages_without_the_head():
    net = archdsl.load("resnet50")
    backbone = net.backbone()
    assert [f[:3] for f in backbone.features if f.name in backbone.ir.output_names] == [
        ("layer1", 256, 4),
        ("layer2", 512, 8),
        ("layer3", 1024, 16),
        ("layer4", 2048, 32),
    ]
    assert backbone.params == net.params - 2049 * 1000
    assert net.backbone("layer2").output_shape == (512, 28, 28)
    with pytest.raises(archdsl.ArchError, match="did you mean `layer2`"):
        net.backbone("layr2")


def test_an_error_in_a_labelled_chain_is_reported_alone():
    with pytest.raises(archdsl.SpecError) as raised:
        build("a: rleu -> b\nconv(3, 3)", "block b { relu }")
    assert [d.message for d in raised.value.diagnostics] == ["`rleu` is not defined"]


def test_two_layers_can_trade_places():
    assert ops(build("relu -> bn -> gelu", relu="gelu", gelu="relu")) == ["gelu", "bn", "relu"]


def test_calling_a_finished_layer_again_changes_nothing():
    net = build("let c = conv(4, 1)\ndefault conv(bias = false)\nc -> c()")
    assert options(net, "bias") == [True, True]


def test_a_named_input_is_an_argument():
    net = build("input depth: 1x8x8\nconcat(identity, depth)", input="3x4x4", depth=(2, 4, 4))
    assert net.output_shape == (5, 4, 4)


def test_the_library_knows_its_names_before_it_is_parsed():
    sources = map(files.read_source, files.LIBRARY.glob("*.arch"))
    defined = [item.name.text for source in sources for item in parse_file(source).items]
    assert sorted(defined) == sorted(library(files.LIBRARY).names)
