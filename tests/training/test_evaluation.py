"""No image that a run has trained on is scored, and several runs make one table."""

import csv
import json
import shutil
from pathlib import Path

import pytest
from PIL import Image, ImageOps
from support.training import archdsl, evaluated, result, stopped_after_an_epoch, write_folder

from archdsl.training import Run
from archdsl.training.datasets import open_data

TRAIN = "train tiny.arch --batch-size 6 --epochs 1"
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def trained_on():
    """The paths of the 36 of 40 images that `run` has trained on."""
    write_folder(Path("pets"), each=20, suffix=".bmp")
    assert archdsl(f"{TRAIN} --data pets -o run") == 0
    return [Path(path) for path in open_data("pets").train((1, 8, 8), {}).paths]


def invert(paths):
    for path in paths:
        ImageOps.invert(Image.open(path)).save(path)


def test_added_files_are_tested_on_but_not_the_training_images(trained_on, capsys):
    write_folder(Path("pets"), each=3, skip=20)
    shutil.copy(trained_on[0], "pets/cat/copy.bmp")
    assert archdsl("evaluate run") == 1
    assert "tests on those that it has not trained on" in capsys.readouterr().err
    assert archdsl("evaluate run --data pets") == 0
    out, err = capsys.readouterr()
    assert "of 10 images" in out
    assert "not tested on: 37 of the 47 images" in err


def test_an_image_is_known_after_it_is_renamed_and_converted(trained_on, capsys):
    write_folder(Path("other/train"), each=1, skip=30)
    write_folder(Path("other/test"), each=1, skip=20)
    for number, path in enumerate(trained_on):
        Image.open(path).convert("RGB").save(f"other/test/{path.parent.name}/new{number}.png")
    assert evaluated(capsys, "run --data other")["images"] == 2
    for path in ("other/test/cat/40.png", "other/test/dog/41.png"):
        Path(path).unlink()
    assert archdsl("evaluate run --data other") == 1
    assert "trained on all 36 of the test images" in capsys.readouterr().err


def test_changed_pixels_are_changed_data(trained_on, capsys):
    invert(trained_on[:1])
    for line in ("evaluate run", "train --resume run"):
        assert archdsl(line) == 1
        assert "not those that the run started with" in capsys.readouterr().err
    assert evaluated(capsys, "run --data pets")["images"] == 4


def test_a_copy_of_a_test_image_is_not_trained_on_even_after_resuming(capsys):
    write_folder(Path("pets/train"), each=12)
    write_folder(Path("pets/test"), each=4, skip=9, suffix=".bmp")
    line = f"{TRAIN} --data pets --epochs 2 --resume -o"
    assert archdsl(line, "whole") == 0
    assert "not trained on: 6 of the training images" in capsys.readouterr().err
    assert Run("whole").to_torch().body.bn1.num_batches_tracked == 2 * 18 // 6
    assert evaluated(capsys, "whole")["images"] == 8
    stopped_after_an_epoch(line, "broken")
    assert archdsl(line, "broken") == 0
    assert result("broken") == result("whole")


def test_a_run_is_not_tested_on_what_its_starting_weights_were_trained_on(trained_on, capsys):
    write_folder(Path("more/train"), each=6, skip=30)
    write_folder(Path("more/test"), each=2, skip=20)
    shutil.copy(trained_on[0], "more/test/cat/old.bmp")
    assert archdsl(f"{TRAIN} --data more --weights run -o next") == 0
    assert "on 4 images" in capsys.readouterr().out
    assert evaluated(capsys, "next")["images"] == 4
    assert evaluated(capsys, "next --data pets")["images"] == 4


def stored_run(name):
    """Each was stopped after the first of 2 epochs on these images. Never edit one."""
    write_folder(Path("pets"), each=20, suffix=".bmp")
    return Run(shutil.copytree(STORED / name, "run"))


@pytest.mark.parametrize("name", sorted(path.name for path in STORED.glob("folder_format*")))
def test_a_run_on_a_folder_of_every_format_evaluates_and_resumes(name, capsys):
    (row,) = stored_run(name).metrics
    score = evaluated(capsys, "run --data pets")
    assert (score["images"], score["loss"]) == (4, pytest.approx(row.test_loss, abs=1e-4))
    assert archdsl("train --resume run --data pets") == 0
    assert Run("run").metrics[1].train_loss < row.train_loss
    invert(Path("pets/cat").iterdir())
    assert archdsl("train --resume run --data pets") == 1


def test_a_run_of_format_1_knows_its_images_only_while_its_data_is_there(capsys):
    stored_run("folder_format1")
    shutil.copytree("pets", "grown")
    write_folder(Path("grown"), each=1, skip=20)
    assert archdsl("evaluate run --data grown") == 1
    assert "cannot be told from the others" in capsys.readouterr().err
    write_folder(Path("test"), each=3, skip=20)
    assert evaluated(capsys, "run --data test")["images"] == 6
    settings = json.loads(Path("run/run.json").read_text())
    settings["data"]["folder"] = "pets"
    Path("run/run.json").write_text(json.dumps(settings))
    assert evaluated(capsys, "run --data grown")["images"] == 4 + 2


def test_several_runs_make_one_table_of_what_differs(capsys):
    assert archdsl(f"{TRAIN} --data digits --subset 24 -o a") == 0
    assert archdsl(f"{TRAIN} --data digits --subset 24 --set width=4 --lr 0.05 -o =b_1") == 0
    rows = evaluated(capsys, "a =b_1")["rows"]
    assert [row["arguments"] for row in rows] == [
        {"lr": 0.1, "width": None},
        {"lr": 0.05, "width": 4},
    ]
    for row in rows:
        run = Run(row["run"])
        assert row["accuracy"] == pytest.approx(run.metrics[-1].test_accuracy, abs=1e-6)
        assert row["params"] == sum(p.numel() for p in run.to_torch().parameters())
        assert row["macs"] == run.network.macs
    assert archdsl("evaluate a =b_1") == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].split() == [
        "Run",
        "Accuracy",
        "Loss",
        "Images",
        "Params",
        "MACs",
        "lr",
        "width",
    ]
    assert archdsl("evaluate a =b_1 -o t.csv") == archdsl("evaluate a =b_1 -o t.tex") == 0
    assert [row["run"] for row in csv.DictReader(Path("t.csv").read_text().splitlines())] == [
        "a",
        "'=b_1",
    ]
    assert r"=b\_1" in Path("t.tex").read_text()
    assert archdsl("evaluate a =b_1 -o a/metrics.csv") == 1


def test_data_that_has_moved_is_asked_for(trained_on, capsys):
    before = evaluated(capsys, "run")
    Path("pets").rename("moved")
    for line in ("evaluate run", "train --resume run"):
        assert archdsl(line) == 1
        assert "name its new place with --data" in capsys.readouterr().err
    assert evaluated(capsys, "run --data moved") == before


def test_classes_are_matched_however_their_accents_are_stored(capsys):
    write_folder(Path("linux"), ("\xe9lan", "fox"))
    write_folder(Path("mac"), ("e\u0301lan", "fox"))
    assert archdsl(f"{TRAIN} --data linux -o run") == 0
    assert evaluated(capsys, "run --data mac") == pytest.approx(evaluated(capsys, "run"))


def test_the_table_is_not_written_over_the_labels():
    write_folder(Path("flat"))
    for path in list(Path("flat").glob("*/*")):
        path.rename(Path("flat", f"{path.parent.name}{path.name}"))
    text = "".join(f"{path.name},{path.name[:3]}\n" for path in Path("flat").glob("*.png"))
    Path("flat/pets.csv").write_text(text)
    assert archdsl(f"{TRAIN} --data flat -o run") == 0
    assert archdsl("evaluate run -o flat/pets.csv") == 1
    assert Path("flat/pets.csv").read_text() == text
