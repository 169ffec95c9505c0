"""`archdsl predict` and `archdsl compile RUN`."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from support.training import archdsl, contents, pictures, write_folder

from archdsl import load
from archdsl.training import Run

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def run():
    write_folder(Path("pets"), ("cat", "=dog", "élan"))
    line = "train tiny.arch --data pets --set input=3x8x8 --batch-size 9 --epochs 8 --shift 0"
    assert archdsl(f"{line} -o run") == 0
    write_folder(Path("new/deep/er"), ("cat", "=dog", "élan"), each=2, skip=10)
    return Run("run")


def predicted(capsys, line):
    capsys.readouterr()
    assert archdsl(f"predict {line} --format json") == 0
    return json.loads(capsys.readouterr().out)


def test_folders_are_searched_and_every_format_agrees(run, capsys):
    Path("new/notes.txt").write_text("not an image")
    Path("new/phone.heic").touch()
    assert archdsl("predict run new") == 0
    assert "not used: 1 image in a format that is not read" in capsys.readouterr().err
    rows = predicted(capsys, "run new pets/cat/0.png")
    assert [row["file"] for row in rows] == [
        *sorted(map(str, Path("new").rglob("*.png"))),
        "pets/cat/0.png",
    ]
    assert all(row["class"] == Path(row["file"]).parent.name for row in rows)
    found = run.predict(["new", Path("pets/cat/0.png")])
    assert [tuple(row.values()) for row in rows] == [pytest.approx(p, abs=1e-6) for p in found]
    assert archdsl("predict run new -o out.csv") == archdsl("predict run pets/cat/0.png") == 0
    assert capsys.readouterr().out == f"pets/cat/0.png  cat  {found[-1].probability:.4f}\n"
    first = next(csv.DictReader(Path("out.csv").read_text("utf-8").splitlines()))
    assert first == {**rows[0], "class": "'=dog", "probability": str(rows[0]["probability"])}


@pytest.mark.parametrize(
    ("end", "probabilities"),
    [
        ("linear(2)", lambda y: y.softmax(1)),
        ("linear(2) -> softmax", lambda y: y),
        ("linear(2) -> log_softmax", torch.exp),
        ("linear(8) -> reshape(2x4) -> squash -> capsule_lengths", lambda y: y),
    ],
)
def test_the_probability_suits_the_last_layer(end, probabilities):
    Path("end.arch").write_text(f"network End {{\n input 1x8x8\n flatten -> {end}\n}}")
    write_folder(Path("pets"))
    assert archdsl("train end.arch --data pets --epochs 1 --lr 0.001 -o run") == 0
    data = Run("run").settings.data
    inputs = (torch.from_numpy(pictures(1, 2)[0])[:, None] / 255 - data.mean[0]) / data.std[0]
    expected = probabilities(Run("run").to_torch()(inputs)).max().item()
    assert Run("run").predict("pets/cat/0.png")[0].probability == pytest.approx(expected, abs=1e-6)


def test_refusals_name_the_cause_and_change_nothing(run, workplace, capsys):
    Path("empty").mkdir()
    before = contents(workplace)
    for line, status, message in [
        ("predict run absent.png", 1, "no image or folder named `absent.png`"),
        ("predict run empty", 1, "`empty` has no images"),
        ("predict run tiny.arch", 1, "cannot read the image `tiny.arch`"),
        ("predict pets new", 1, "is not a training run"),
        ("predict run new --device cuda", 1, "no device `cuda`"),
        ("predict run pets -o pets/cat/0.png", 1, "one of the files being read"),
        ("predict run new -o run/metrics.csv", 1, "one of the files being read"),
        ("compile run -o run/run.json", 1, "one of the files being read"),
        ("compile run --set width=4", 2, "a run has its own"),
        ("compile tiny.arch --weights run -o a.onnx", 1, "with --set classes=N"),
        ("compile resnet20 --weights run -o a.onnx", 1, "checkpoint"),
    ]:
        assert archdsl(line) == status
        said = capsys.readouterr().err
        assert message in said
        assert not any(option in said for option in ("=True", "--new-head", "--fresh", "--adapt"))
    assert contents(workplace) == before


def from_onnx_alone(path, images):
    """What the example in the manual gives, with only the file, Pillow and ONNX Runtime."""
    manual = (Path(__file__).parents[2] / "docs/deploy.md").read_text("utf-8")
    example = re.search(r"```py\n(.*?)```", manual, re.DOTALL)[1].replace("clothes.onnx", path)
    classes, probabilities = [], []
    for image in images:
        exec(example.replace('"shoe.png"', repr(image)), names := {})
        best = torch.from_numpy(names["scores"][0]).softmax(0).max(0)
        classes.append(names["classes"][best.indices])
        probabilities.append(best.values.item())
    return classes, probabilities


@pytest.mark.parametrize(
    "source", ["run", "old", "tiny.arch --set classes=3 --set input=1x8x8 --weights run"]
)
def test_onnx_runtime_agrees_with_predict_from_the_file_alone(run, source, capsys):
    shutil.copytree(STORED / "format1", "old")
    Image.open("pets/cat/0.png").resize((20, 20), 0).save("new/large.png")
    Image.open("pets/cat/0.png").resize((99, 75), 0).save("new/photograph.jpg")
    noise = np.random.default_rng(0).integers(0, 256, (8, 13, 2), np.uint8)
    Image.fromarray(noise).save("new/wide_and_transparent.png")
    rows = predicted(capsys, "old new" if source == "old" else "run new")
    assert archdsl(f"compile {source} --to onnx -o net.onnx") == 0
    classes, probabilities = from_onnx_alone("net.onnx", [row["file"] for row in rows])
    assert classes == [row["class"] for row in rows]
    assert probabilities == pytest.approx([row["probability"] for row in rows], abs=2e-3)


def test_a_run_of_deep_images_keeps_its_levels_at_another_size():
    write_folder(Path("deep"), change=lambda pixels: pixels.astype(np.uint16) + 5000)
    assert archdsl("train tiny.arch --data deep --epochs 1 -o run") == 0
    assert archdsl("compile tiny.arch --set classes=2 --weights run -o net.onnx") == 0
    notes = onnxruntime.InferenceSession("net.onnx").get_modelmeta().custom_metadata_map
    steps, data = json.loads(notes["preprocessing"]), Run("run").settings.data
    assert (steps["shape"], steps["mean"]) == ([3, 16, 16], [*data.mean] * 3)
    assert steps["levels"] == {"integer": [*data.levels["integer"]]}


def test_compile_says_that_there_are_averaged_weights_too(capsys):
    state = load("tiny.arch").to_torch().state_dict()
    torch.save({"state_dict": state, "state_dict_ema": state}, "last.pth")
    assert archdsl("compile tiny.arch --weights last.pth -o net.onnx") == 0
    assert "also in the checkpoint: state_dict_ema" in capsys.readouterr().err


def test_a_run_compiles_to_its_own_source(run, capsys):
    capsys.readouterr()
    assert archdsl("compile run") == 0
    assert "class TrainedTiny(" in capsys.readouterr().out
