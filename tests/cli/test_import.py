"""`archdsl import`, and models where `draw`, `summary` and `diff` take a spec."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import archdsl
from archdsl.cli.main import main

MODEL = """\
import torch
from torch import nn

print("loading")


class Net(nn.Module):
    def __init__(self, classes=10, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.bn = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width)
        self.fc = nn.Linear(width, classes)

    def forward(self, x):
        x = self.bn(self.conv(x)).relu()
        return self.fc(x.mean((2, 3)))


class Text(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed, self.kind = nn.Embedding(words, 4), nn.Embedding(2, 4)

    def forward(self, ids, unused=None, kinds=None):
        return self.embed(ids) + self.kind(kinds)


def checked():
    net = Net()
    assert net.fc.weight.abs().sum().item() > 0
    return net


def huge():
    return nn.Sequential(*[nn.Linear(20_000, 20_000) for _ in range(100)])


built, number = Net(), lambda: 3
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MODEL)
    yield
    sys.modules.pop("mine", None)


@pytest.fixture
def run(capsys):
    def command(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return command


@pytest.mark.parametrize("source", ["mine.py:Net", "mine:Net", "mine.py:checked", "mine.py:built"])
def test_the_spec_alone_goes_to_standard_output(run, source):
    status, out, _ = run(f"import {source} --input 3x8x8")
    net = archdsl.parse(out)
    assert (status, net.name, net.params, net.input_shape) == (0, "Net", 170, (3, 8, 8))


@pytest.mark.parametrize(("file", "read"), [("w.safetensors", load_file), ("w.pt", torch.load)])
def test_arguments_and_saved_weights(run, file, read):
    line = f"import mine.py:Net --input 3x8x8 --arg classes=3 -o net.arch --save-weights {file}"
    assert run(line)[0] == 0
    ours, x = archdsl.load("net.arch").to_torch().eval(), torch.randn(2, 3, 8, 8)
    ours.load_state_dict(read(file))
    torch.testing.assert_close(ours(x), sys.modules["mine"].Net(3).eval()(x))
    assert run("fmt --check net.arch")[0] == 0


def test_ids_and_keyword_inputs(run):
    status, out, _ = run("import mine.py:Text --arg words=9 --input ids(5) --input kinds=ids(5)")
    net = archdsl.parse(out)
    assert (status, net.ir.input_names, net.output_shape) == (0, ("input", "kinds"), (5, 4))


def test_other_commands_take_a_model(run):
    assert run("draw mine.py:Net --input 3x8x8 -o net.svg")[0] == 0
    assert "Net" in Path("net.svg").read_text()
    assert "170" in run("summary mine.py:checked --input 3x8x8")[1]
    assert "40,002,000,000" in run("summary mine.py:huge --input 20000")[1]
    status, out, _ = run("diff resnet18 torchvision:resnet18 --format json")
    assert (status, json.loads(out)["changes"]) == (0, [])


@pytest.mark.parametrize(
    ("source", "shape"),
    [
        ("timm:test_resnet", (3, 160, 160)),
        ("timm:test_resnet --arg in_chans=1", (1, 160, 160)),
        ("torchvision:efficientnet_b1", (3, 240, 240)),
        ("torchvision:r3d_18", (3, 16, 112, 112)),
    ],
)
def test_a_librarys_model_has_its_own_input(run, source, shape):
    status, out, _ = run(f"summary {source}")
    assert status == 0 and "×".join(map(str, shape)) in out


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("check mine.py", 1, "`archdsl import mine.py:Text --input 3x224x224 -o net.arch`"),
        ("draw mine.py", 1, "`mine.py` is Python, and not a spec"),
        ("import mine.py", 1, "mine.py:Text"),
        ("compile timm:resnet18", 1, "`archdsl import timm:resnet18 -o net.arch`"),
        ("import resnet18", 2, "names no model"),
        ("import mine.py:Net", 2, "needs the shape of its input"),
        ("summary resnet18 --input 3x8x8", 2, "--set input="),
        ("import mine.py:Nett --input 4", 1, "did you mean `Net`?"),
        ("import mine.py:number --input 4", 1, "gives a int, and not an nn.Module"),
        ("import other.py:Net --input 4", 1, "cannot read `other.py`"),
        ("import no_such_package.models:Net --input 4", 1, "there is no Python module"),
        ("import torchvision:resnet5", 1, "did you mean `resnet50`?"),
        ("import mine.py:Text --input 4", 1, "--arg NAME=VALUE"),
        ("import mine.py:Net --input 1x3x32x32", 1, "leave out the batch"),
        ("import mine.py:Net --input 3x8x8 -o mine.py", 1, "is one of the files being read"),
        ("import mine.py:Net --input 3x8x8 --save-weights mine.py", 1, "files being read"),
        ("import mine.py:Net --input 3x8x8 -o no/x --save-weights w.pt", 1, "cannot write"),
    ],
)
def test_wrong_calls_leave_all_files_alone(run, line, status, said):
    found, out, err = run(line)
    assert (found, out) == (status, "") and said in err
    assert {p.name for p in Path().iterdir()} <= {"mine.py", "__pycache__"}
    assert Path("mine.py").read_text() == MODEL


@pytest.mark.parametrize(
    ("old", "new", "shape", "said", "line"),
    [
        ("", "", "5x8x8", "running `Net` on 5×8×8 raises RuntimeError", 15),
        ("nn.BatchNorm2d", "nn.Batchnorm", "3x8x8", "raises AttributeError", 11),
        ('print("loading")', "raise SystemExit(2)", "3x8x8", "raises SystemExit: 2", 4),
        ('print("loading")', "import nothing_here", "3x8x8", "ModuleNotFoundError", 4),
        ('print("loading")', "x = = 1", "3x8x8", "raises SyntaxError", 4),
    ],
)
def test_errors_come_short_at_the_users_line(run, old, new, shape, said, line):
    Path("mine.py").write_text(MODEL.replace(old, new))
    status, _, err = run(f"draw mine.py:Net --input {shape}")
    assert status == 1 and said in err and f"--> mine.py:{line}:" in err
    assert len(err.splitlines()) < 8 and "site-packages" not in err


def test_a_spec_runs_no_python_and_loads_no_torch():
    code = """import sys; from archdsl.cli.main import main
for line in "summary resnet18", "diff resnet18 resnet34", "draw resnet18", "draw mine.py":
    main(line.split())
assert not {"torch", "mine"} & {*sys.modules}"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
