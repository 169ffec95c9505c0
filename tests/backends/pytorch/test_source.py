"""The generated file as a product: readable, clean under ruff, and safe from a spec's text."""

import ast
import random
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from support.any_spec import any_spec
from support.sized_spec import any_arguments, sized_spec
from torch import nn

import archdsl
from archdsl import files
from archdsl.backends.pytorch import helpers
from archdsl.backends.pytorch.names import MODULE_ATTRIBUTES

GOLDEN = Path(__file__).parent / "golden"


def model_part(source):
    return re.split(r"\n\n\ndef (?:chain|he_init)", source)[0] + "\n"


def random_nets(count):
    nets = {f"random{seed}": archdsl.parse(any_spec(seed, seed % 2)) for seed in range(count)}
    for seed in range(count):
        with suppress(archdsl.SpecError):
            arguments = any_arguments(random.Random(seed))
            nets[f"sized{seed}"] = archdsl.parse(sized_spec(seed, seed % 2), **arguments)
    return nets


@pytest.mark.parametrize(
    "name", ["resnet50", "pyramidnet_a48", "densenet_bc100_k12", "unet", "mobilenet_v2"]
)
def test_plain_source(name, golden):
    golden(GOLDEN / f"{name}.txt", model_part(archdsl.load(name).source(plain=True)))


def test_every_file_needs_only_torch_and_passes_ruff(tmp_path):
    nets = {name: archdsl.load(name) for name in files.shipped_names()}
    nets |= random_nets(40) | {"backbone": nets["mobilenet_v2"].backbone()}
    for name, net in nets.items():
        for plain in (False, True):
            source = net.source(plain)
            (tmp_path / f"{name}_{plain:d}.py").write_text(source, encoding="utf-8")
            imports = [
                line
                for line in source.splitlines()
                if line.lstrip().startswith(("import ", "from "))
            ]
            allowed = {
                "torch",
                "math",
                "typing",
                "fractions",
                "collections",
                *["archdsl"] * (not plain),
            }
            assert {line.split()[1].split(".")[0] for line in imports} <= allowed
            assert not re.search(r"\b(torch|nn|F)[\w.]*\._", source)
    for command in (["check", "--extend-select", "I"], ["format", "--diff"]):
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", tmp_path]
        result = subprocess.run(ruff, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[:3000]


@pytest.mark.parametrize("name", ["pyramidnet_a270", "resnet50", "densenet121"])
def test_a_file_is_short_and_checks_no_size_at_run_time(name):
    source = archdsl.load(name).source()
    assert len(source.splitlines()) < 150
    assert "alike" not in source


def test_every_use_of_an_activation_is_a_module():
    model = archdsl.load("resnet18").to_torch(plain=True)
    calls = []
    for module in model.modules():
        if isinstance(module, nn.ReLU):
            module.register_forward_hook(lambda module, *_: calls.append(module))
    model(torch.randn(2, 3, 32, 32))
    assert len(calls) == len(set(calls)) == 17


def test_depth_adds_no_lines():
    short, long = (archdsl.load("resnet110", depth=depth).source() for depth in (110, 998))
    assert len(model_part(long).split("class", 1)[1].splitlines()) == len(
        model_part(short).split("class", 1)[1].splitlines()
    )


def test_helpers_are_pasted_only_where_used():
    source = archdsl.load("lenet5").source(plain=True)
    defined = {node.name for node in ast.parse(source).body if hasattr(node, "name")}
    assert defined == {"LeNet5", "chain", "he_init", "check_sizes"}


def test_the_helpers_read_as_text_are_those_that_python_reads():
    found = {}
    for path in (Path(archdsl.__file__).parent / "backends" / "pytorch" / "library").glob("*.py"):
        for node in ast.parse(path.read_text("utf-8")).body:
            if isinstance(node, ast.Import | ast.ImportFrom | ast.Expr):
                continue
            target = (
                node.targets[0] if isinstance(node, ast.Assign) else getattr(node, "target", node)
            )
            name = getattr(target, "id", None) or target.name
            assert name not in found, f"two helpers are named {name}"
            found[name] = ast.dump(node)
    read = helpers._definitions()
    assert {name: ast.dump(ast.parse(text).body[0]) for name, text in read.items()} == found


def test_no_attribute_of_a_module_is_left_unreserved():
    assert {name for name in dir(nn.Sequential()) if name[0] != "_"} <= MODULE_ATTRIBUTES


LABELS = """
    class to training forward type self x out nn F torch None super range i _modules __class__
    __init__ _ chain he_init append stage 主干 étage ﬁn fin l other to_
""".split()  # noqa: SIM905


@pytest.mark.parametrize("plain", [True, False])
def test_any_label_gives_a_working_module(plain):
    lines = "\n".join(f"{label}: conv(2, 1) -> bn" for label in LABELS)
    used = ", ".join(LABELS)
    text = f"network N {{\ninput 2x3x3\n{lines}\nlast: concat({used})\noutput last, {used}\n}}"
    net = archdsl.parse(text)
    model = net.to_torch(plain).train().to("cpu").eval()
    outputs = model(torch.randn(1, 2, 3, 3))
    assert sum(p.numel() for p in model.parameters()) == net.params
    torch.testing.assert_close(outputs[0], torch.cat(outputs[1:], dim=1))


@pytest.mark.parametrize("name", LABELS[:20])
def test_any_name_works_for_a_block_its_parameter_and_a_network(name):
    text = f"""block {name}({name}) {{ conv({name}, 1) -> relu }}
    network {name}2 {{
      input 2x3x3
      for w in [3, 4, 5] {{ stage s: 2 x {name}(w) }}
    }}"""
    assert archdsl.parse(text).to_torch()(torch.randn(1, 2, 3, 3)).shape == (1, 5, 3, 3)
    net = archdsl.parse(f"network {name} {{\ninput 2x3x3\nit: conv(5, 1) -> bn\n}}")
    assert net.to_torch()(torch.randn(1, 2, 3, 3)).shape == (1, 5, 3, 3)


@pytest.mark.parametrize(
    "comment", ['"""; raise SystemExit; """', "ends in \\", "\\N{ \\x \x1b\x0c", "coding: utf-7"]
)
def test_a_description_stays_text(comment):
    source = archdsl.parse(f"# {comment}\nnetwork N {{\ninput 3\nlinear(2)\n}}").source(plain=True)
    tree = ast.parse(source.encode())
    assert [type(node).__name__ for node in tree.body] == [
        "Expr",
        "Import",
        "ImportFrom",
        "ClassDef",
        "FunctionDef",
    ]
    assert comment.split()[0] in ast.get_docstring(tree)


def test_the_message_of_a_require_stays_text():
    message = "{0} \\ ' é \x1b {n}"
    text = f'network N(n = 2) {{\ninput 3\nrequire n > 1, "{message}"\nlinear(n)\n}}'
    with pytest.raises(ValueError) as raised:
        type(archdsl.parse(text).to_torch(plain=True))(n=1)
    assert str(raised.value) == message


@pytest.mark.parametrize("name", ["max", "whole", "Fraction", "math", "k", "in_channels", "f", "B"])
def test_any_name_works_for_a_function_and_an_argument(name):
    text = f"""let f(v) = round(v / 2) + 1
    let {name}_(v) = ceil(v / 3)
    network N({name} = 4.5) {{
      input 2x3x3
      widen additive({name}) {{ stage s: 2 x basic }}
      conv(f({name}) + {name}_({name}), 1)
    }}"""
    assert archdsl.parse(text).to_torch()(torch.randn(2, 2, 3, 3)).shape == (2, 5, 3, 3)


def test_inserting_a_stage_leaves_the_other_keys_alone():
    text = """network N(extra = false) {
      input 3x8x8
      stem: conv(8, 3) -> bn
      stage a: 2 x basic(8)
      if extra { stage between: 1 x basic(8) }
      stage b: 2 x basic(16, stride = 2)
    }"""
    before, after = (archdsl.parse(text, extra=e).to_torch().state_dict() for e in (False, True))
    assert [key for key in after if not key.startswith("between.")] == list(before)


@pytest.mark.parametrize("name", ["rotate", "whole", "math", "check_sizes", "speed_up", "half"])
def test_an_input_keeps_its_name_beside_a_helper_or_function_that_has_it(name):
    body = f"input 3x4x4\ninput {name}: 3x4x4\nconcat(identity, {name}) -> conv(w / 2, 1)"
    half = "let half(a) = round(a / 2)"
    model = archdsl.parse(f"{half}\nnetwork N(w = 4) {{\n{body}\n}}").to_torch()
    x = torch.randn(1, 3, 4, 4)
    assert model(x, **{name: x}).shape == (1, 2, 4, 4)


def test_an_input_never_hides_a_helper_that_forward_calls():
    body = "input 3x4x4\ninput count_up: [3]\nindices(3) + count_up"
    model = archdsl.parse(f"network N {{\n{body}\n}}").to_torch()
    assert model(torch.ones(1, 3, 4, 4), torch.ones(1, 3)).tolist() == [[1, 2, 3]]


def test_a_class_gives_way_only_to_a_helper_that_its_file_needs():
    text = "block learned {{ conv(3, 1) }}\nnetwork Embedding {{\ninput 3x4x4\nlearned\n{}\n}}"
    for ending, inner in [("relu", "Learned"), ("identity * parameter(3)", "Learned_")]:
        model = archdsl.parse(text.format(ending)).to_torch()
        assert [type(each).__name__ for each in (model, model.learned1)] == ["Embedding", inner]
        assert model(torch.ones(1, 3, 4, 4)).shape == (1, 3, 4, 4)


def test_a_rule_that_also_gives_the_width_before_its_stages():
    net = archdsl.parse("""
        block unit(width) { conv(width, 1) }
        network Wide {
          input 3x4x4
          conv(16, 1)
          widen additive(48) { stage body: 18 x unit }
        }""")
    assert net.to_torch(plain=True)(torch.ones(1, 3, 4, 4)).shape == (1, 64, 4, 4)


def test_an_argument_that_is_a_number_here_and_a_list_there():
    text = "block unit(kernel) { conv(4, kernel) }\n"
    text += "network N {\ninput 3x9x9\nunit(1) -> unit([1, 7])\n}"
    sizes = [p.shape[2:] for p in archdsl.parse(text).to_torch(plain=True).parameters()]
    assert sizes[::2] == [(1, 1), (1, 7)]


def test_an_argument_that_is_a_grid_here_and_a_map_there():
    net = archdsl.parse("""
        block unit(width, other) { to_map(like = other) -> conv(width, 1) -> tokens }
        network N {
          input 4x6x5
          a: grid
          b: to_map
          tokens -> unit(8, a) -> unit(4, b) -> unit(2, b)
        }""")
    assert net.to_torch(plain=True)(torch.ones(1, 4, 6, 5)).shape == (1, 30, 2)
