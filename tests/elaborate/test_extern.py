"""`extern`: layers whose classes the caller supplies."""

import copy
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.counting import measure
from torch import nn

import archdsl
from archdsl.cli.main import main
from archdsl.files import text_source
from archdsl.syntax.format import format_source

OWN = Path(__file__).parents[1] / "specs" / "examples" / "own_layer.arch"
FILE = """
from torch import nn


class Star(nn.Module):
    def __init__(self, channels):
        super().__init__()

    def forward(self, x):
        return x * x.sigmoid()


class BLUR(nn.Conv2d):
    def __init__(self, channels, width, kernel):
        super().__init__(channels, width, kernel, 2, kernel // 2)
"""


class Noisy(nn.BatchNorm2d):
    """It draws random numbers and counts its calls, whatever its mode."""

    def forward(self, x):
        self.num_batches_tracked += 1
        self.running_mean = self.running_mean + random.random()
        return x + torch.rand(())


def blur(channels, width, kernel):
    return nn.Conv2d(channels, width, kernel, 2, kernel // 2)


def network(externs, body):
    return archdsl.parse(f"{externs}\nnetwork N(w = 6) {{\ninput 4x8x8\n{body}\n}}")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my_layers.py").write_text(FILE)
    yield tmp_path
    sys.modules.pop("my_layers", None)


def test_checking_tables_and_figures_need_no_class():
    net = archdsl.load(OWN)
    assert not net.warnings and "blur(16, 3)" in net.draw().content
    assert net.summary()["macs"] == "unknown"
    layers = {layer["name"]: layer for layer in json.loads(net.to_json())["layers"]}
    assert (layers["down"]["shape"], layers["down"]["macs"]) == ([16, 16, 16], 16**3 * 8 * 9)
    assert layers["stem.star1"]["params"] == 0
    other = archdsl.parse(OWN.read_text().replace("blur(16", "blur(32"))
    assert "32" in str(net.diff(other))
    with pytest.raises(archdsl.ArchError, match=r"no class is given for .*`star` and `blur`"):
        net.to_torch()


def test_a_class_gets_the_channels_and_then_the_arguments():
    calls = []

    def mix(*arguments):
        calls.append(arguments)
        return nn.Identity()

    declared = 'extern mix(a, rate = a / 4, mode = "x", sides = [1, 0.5], flag = true)'
    network(declared, "conv(w, 1) -> mix(2) -> mix(w, flag = false)").to_torch(layers={"mix": mix})
    assert calls == [(6, 2, 0.5, "x", (1, 0.5), True), (6, 6, 1.5, "x", (1, 0.5), False)]


def test_stated_counts_are_those_of_the_module_and_its_class_takes_other_sizes():
    declared = """
    extern grow(w, stride = 1) = basic(w, stride), params = (9 * input.channels + 1) * w,
      macs = 9 * input.channels * output.channels * output.rows * output.columns
    block pair(width) { grow(width) -> grow(2 * width) }"""
    body = "stage a: 3 x grow(w, stride = 2)\npair(w) -> pair(5) -> flatten -> linear(2)"
    net = network(declared, body)
    model = net.to_torch(layers={"grow": lambda c, width, s: nn.Conv2d(c, width, 3, s, 1)})
    _, params, macs = measure(model, torch.randn(2, 4, 8, 8))
    assert (params, macs) == (net.params, net.macs) == (net.params, net.summary()["macs"])
    assert measure(type(model)(w=3), torch.randn(2, 4, 8, 8))[1] == net.set(w=3).params


def test_a_label_is_a_further_input_and_a_layer_can_be_shared_or_replace_another():
    class Gate(nn.PReLU):
        def forward(self, x, by=None):
            return super().forward(x) * (1 if by is None else by)

    declared = "extern gate(by), params = input.channels\nextern act, params = input.channels"
    body = "side: tanh\nrelu -> gate(side) -> max_pool(2) -> relu"
    net = network(declared, f"shared one = act\nreplace relu = one\n{body}")
    model, x = net.to_torch(layers={"gate": Gate, "act": Gate}), torch.randn(2, 4, 8, 8)
    assert [*model.state_dict()] == ["one.weight", "gate1.weight"] and net.params == 8
    gated = model.gate1(model.one(x.tanh()), x.tanh())
    torch.testing.assert_close(model(x), model.one(torch.max_pool2d(gated, 2)))


def test_the_check_leaves_statistics_and_the_random_state_alone():
    net = network("extern noisy", "noisy -> conv(w, 1)")
    torch.manual_seed(0)
    random.seed(0)
    model, after = net.to_torch(layers={"noisy": Noisy}), (torch.rand(()), random.random())
    assert model.noisy1.training and not model.noisy1.num_batches_tracked
    assert not model.noisy1.running_mean.any()
    torch.manual_seed(0)
    random.seed(0)
    assert torch.equal(type(model)().conv1.weight, model.conv1.weight)
    assert after == (torch.rand(()), random.random())


@pytest.mark.parametrize(
    ("maker", "message"),
    [
        (lambda c, w, k: nn.Conv2d(c, w, k), "takes 8×32×32 to 16×30×30, but .* declares 16×16×16"),
        (lambda c, w, k: nn.Flatten(0), "to 16384 for a batch of 2"),
        (lambda c, w, k: nn.Conv2d(3, w, k), "cannot run on 8×32×32: it raises RuntimeError"),
        (lambda c, w, k: nn.MaxPool2d(2, return_indices=True), "gives tuple"),
        (lambda c, w, k: torch.relu, "must be an nn.Module"),
        (nn.ReLU, r"building `ReLU\(8, 16, 3\)` for `blur` raises TypeError"),
        (nn.ReLU(), "is given an object of type ReLU"),
    ],
)
def test_building_holds_a_layer_to_its_declaration(maker, message):
    with pytest.raises(archdsl.ArchError, match=message):
        archdsl.load(OWN).to_torch(layers={"star": nn.Identity, "blur": maker})


def test_a_count_that_the_layer_does_not_have_is_a_warning():
    with pytest.warns(UserWarning, match="has 4 parameters, but the spec counts 5"):
        network("extern act, params = 5", "act").to_torch(layers={"act": nn.PReLU})


def test_two_models_keep_their_own_classes_and_copy():
    net, x = archdsl.load(OWN), torch.randn(2, 3, 32, 32)
    one, two = (net.to_torch(layers={"star": s, "blur": blur}) for s in (nn.Identity, nn.PReLU))
    assert [type(type(m)().stem.star1) for m in (one, two)] == [nn.Identity, nn.PReLU]
    for made in (copy.deepcopy(two), pickle.loads(pickle.dumps(two))):
        torch.testing.assert_close(made(x), two(x))


def test_a_compiled_file_imports_the_layers_and_a_pickle_opens_beside_them(folder):
    assert main(["compile", str(OWN), "--layers", "my_layers.py", "--plain", "-o", "net.py"]) == 0
    assert "from my_layers import BLUR, Star\n" in Path("net.py").read_text()
    torch.save(archdsl.load(OWN).to_torch(layers="my_layers.py"), "model.pt")
    script = """import net, torch
stored, model, x = torch.load("model.pt", weights_only=False), net.Own(), torch.randn(1, 3, 32, 32)
model.load_state_dict(stored.state_dict())
torch.testing.assert_close(model(x), stored(x))"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (FILE.replace("Star", "Stars"), "my_layers.py", "has no class for the layer `star`"),
        (FILE + "Blur = BLUR", "my_layers.py", "`BLUR` and `Blur` could each be"),
        ("\n1 / 0", "my_layers.py", "`my_layers.py`, line 2 raises ZeroDivisionError"),
        ("class", "my_layers.py", "raises SyntaxError"),
        (FILE, "my-layers.py", "cannot import the layer `star` from `my-layers`"),
        (None, "absent.py", "cannot read `absent.py`"),
    ],
)
def test_a_bad_file_of_layers_is_named(folder, capsys, text, name, message):
    if text:
        Path(name).write_text(text)
    assert main(["compile", str(OWN), "--layers", name, "-o", "net.py"]) == 1
    assert message in capsys.readouterr().err and not Path("net.py").exists()


def test_the_file_of_layers_is_never_overwritten(folder):
    assert main(["compile", str(OWN), "--layers", "my_layers.py", "-o", "my_layers.py"]) == 1
    assert Path("my_layers.py").read_text() == FILE


def test_fmt_lays_out_externs_shared_chains_and_lists():
    text = "extern  a( w )=conv(w,3),params=1,\n macs=2\nblock b{shared  t=a(1)->relu\n[ t,t ]}"
    wanted = "extern a(w) = conv(w, 3), params = 1,\n  macs = 2\n\n"
    wanted += "block b {\n  shared t = a(1) -> relu\n  [t, t]\n}\n"
    assert format_source(text_source(text, "spec")) == wanted


def test_extern_stays_free_as_a_name():
    assert network("block extern { conv(2, 1) }", "extern\nextern: relu").output_shape == (2, 8, 8)


@pytest.mark.parametrize(
    "body",
    [
        "e({}) -> e({})",
        "[e({}), e({})] -> add",
        "unit({}) -> unit({})",
        "for k in [{}, {}] {{ e(k) }}",
        "stage s: 2 x either({}, {})",
    ],
)
@pytest.mark.parametrize(
    ("written", "given"),
    [
        (("1", "true"), [1, True]),
        (("false", "0"), [False, 0]),
        (("sqrt(2) ** 0", "true"), [1.0, True]),
        (("[1, 2]", "[cos(0), 2]"), [(1, 2), (1.0, 2)]),
    ],
)
def test_a_class_tells_apart_arguments_that_python_takes_for_equal(body, written, given):
    blocks = "block unit(k) { e(k) }\nblock either(a, b, index) { e(a if index == 0 else b) }"
    seen = []
    net = network(f"extern e(k)\n{blocks}", body.format(*written))
    net.to_torch(layers={"e": lambda _, k: seen.append(k) or nn.Identity()})
    assert repr(seen[:2]) == repr(given)
