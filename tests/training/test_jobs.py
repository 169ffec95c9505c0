"""`archdsl train` and `archdsl evaluate`, from the command line."""

import runpy
import shutil
import xml.etree.ElementTree as ElementTree
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support.training import (
    archdsl,
    contents,
    evaluated,
    pictures,
    result,
    stopped_after_an_epoch,
    write_folder,
    write_idx,
)

from archdsl import files
from archdsl.training import Run, curves, run, trainer
from archdsl.training.curves import draw

TRAIN = "train tiny.arch --data digits --batch-size 16"
STORED = Path(__file__).parent / "stored"


@pytest.fixture
def trained():
    assert archdsl(f"{TRAIN} --epochs 2 -o run") == 0
    return Run("run")


def test_it_learns_and_its_weights_work_in_the_standalone_file(capsys):
    assert archdsl(f"{TRAIN} --epochs 12 --shift 0 --set width=16") == 0
    out, err = capsys.readouterr()
    assert "from the data: input = 1x8x8, classes = 10" in err
    stored = Run("runs/tiny")
    last, data = stored.metrics[-1], stored.settings.data
    assert out == f"runs/tiny: test accuracy {last.test_accuracy:.2%} on 37 images\n"
    assert last.test_accuracy > 0.8
    model = runpy.run_path("runs/tiny/model.py")["Tiny"]().eval()
    model.load_state_dict(load_file("runs/tiny/weights.safetensors"))
    pixels, labels = (torch.from_numpy(array[160:]) for array in pictures(197))
    scores = model((pixels[:, None] / 255 - data.mean[0]) / data.std[0])
    assert F.cross_entropy(scores, labels.long()).item() == pytest.approx(last.test_loss, abs=1e-5)
    assert (scores.argmax(1) == labels).sum() == round(37 * last.test_accuracy)


def test_the_steps_are_those_of_a_textbook_loop():
    Path("line.arch").write_text("network Line {\n input 1x8x8\n flatten -> linear(10)\n}")
    line = "train line.arch --data digits --batch-size 999 --shift 0 --weight-decay 0.01"
    assert archdsl(f"{line} --epochs 4 -o run") == 0
    stored = Run("run")
    torch.manual_seed(0)
    model, data = stored.network.to_torch(plain=True), stored.settings.data
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    pixels, labels = (torch.from_numpy(array[:160]) for array in pictures(197))
    for row in stored.metrics:
        inputs = (pixels[:, None] / 255 - data.mean[0]) / data.std[0]
        loss = F.cross_entropy(model(inputs), labels.long())
        assert row.train_loss == pytest.approx(loss.item(), abs=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(stored.to_torch().state_dict(), model.state_dict())


def test_seeds_and_subsets_count_and_each_run_gets_a_new_folder():
    for seed in (1, 1, 2):
        assert archdsl(f"{TRAIN} --epochs 1 --subset 40 --test-subset 9 --seed {seed}") == 0
    assert result("runs/tiny") == result("runs/tiny-2") != result("runs/tiny-3")
    assert Run("runs/tiny").metrics[0].test_images == 9
    assert Run("runs/tiny").to_torch().body.bn1.num_batches_tracked == 40 // 16


def test_mixed_precision_changes_only_the_rounding(trained):
    assert archdsl(f"{TRAIN} --epochs 2 --precision bf16 -o mixed") == 0
    ours, exact = Run("mixed").metrics[0].train_loss, trained.metrics[0].train_loss
    assert ours != exact
    assert ours == pytest.approx(exact, rel=0.05)


def test_a_run_is_evaluated_again_after_it_moves_and_its_spec_changes(trained, capsys):
    last = trained.metrics[-1]
    Path("tiny.arch").write_text("something else")
    Path("run/model.py").write_text("raise SystemExit('the folder is never executed')")
    Path("run").rename("moved")
    score = evaluated(capsys, "moved")
    assert (score["images"], round(score["accuracy"], 6)) == (37, last.test_accuracy)
    assert score["loss"] == pytest.approx(last.test_loss, abs=1e-6)
    assert archdsl("check moved/spec/network.arch") == 0


def test_other_images_are_matched_to_the_classes_by_name(capsys):
    write_folder(Path("pets"), ("cat", "dog", "eel"), each=20)
    assert archdsl("train tiny.arch --data pets --batch-size 9 --epochs 8 --shift 0 -o run") == 0
    assert evaluated(capsys, "run")["images"] == 6
    shutil.rmtree("pets/cat")
    assert archdsl("evaluate run") == 1
    score = evaluated(capsys, "run --data pets")
    assert (score["images"], score["correct"]) == (4, 4)
    write_folder(Path("more"), ("cat", "dog", "eel"), each=5, skip=20)
    shutil.rmtree("more/cat")
    shutil.rmtree("more/dog")
    score = evaluated(capsys, "run --data more")
    assert (score["images"], score["correct"]) == (5, 5)
    assert archdsl("evaluate run --data digits") == 1
    assert "not trained on the class `0 - zero`" in capsys.readouterr().err


@pytest.mark.parametrize(("optimizer", "moments"), [("sgd", slice(None)), ("adam", slice(-4, -3))])
def test_a_run_stopped_at_any_write_ends_as_an_unbroken_one(optimizer, moments, monkeypatch):
    line = f"{TRAIN} --epochs 2 --subset 32 --optimizer {optimizer} --resume -o"
    write, written, stop = files.write_whole, [], None

    def write_until_stopped(path, content):
        if len(written) == stop:
            Path(path).with_name(".0123456789abcdef.tmp").write_text("half a file")
            raise KeyboardInterrupt
        written.append(path)
        write(path, content)

    monkeypatch.setattr(files, "write_whole", write_until_stopped)
    assert archdsl(line, "whole") == 0
    for moment in range(len(written))[moments]:
        written, stop = [], moment
        assert archdsl(line, moment) == 130
        stop = None
        assert archdsl(line, moment) == 0
        assert result(str(moment)) == result("whole")
        assert not list(Path(str(moment)).rglob("*.tmp"))


@pytest.mark.parametrize("name", [run.METRICS, run.CURVES])
def test_a_file_that_another_program_holds_does_not_end_the_run(trained, name, monkeypatch, capsys):
    replace = Path.replace

    def refuse(draft, target):
        if target.name == name:
            raise PermissionError(13, "Permission denied")
        return replace(draft, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", refuse)
        assert archdsl(f"{TRAIN} --epochs 2 -o held") == 0
    assert f"warning: cannot write `{Path('held', name)}`" in capsys.readouterr().err
    assert result("held") == result("run")
    assert archdsl("train --resume held") == 0
    assert Path("held", name).exists()


def test_the_metrics_outlive_a_spreadsheets_edit_or_the_checkpoint(trained):
    rows, table = trained.metrics, trained.folder / run.METRICS
    text = table.read_text()
    table.write_text(text.replace(",", ";").replace(".", ","))
    assert trained.metrics == rows
    table.write_text(text)
    (trained.folder / run.CHECKPOINT).unlink()
    assert trained.metrics == rows


def test_a_nan_stops_the_run_and_keeps_the_last_good_checkpoint(monkeypatch, capsys):
    def rate(recipe, step, steps):
        return 0.1 if step < steps else 1e30

    monkeypatch.setattr(trainer, "learning_rate", rate)
    assert archdsl(f"{TRAIN} --epochs 3 -o run") == 1
    assert "NaN or infinite by step 10 of epoch 2" in capsys.readouterr().err
    assert all(x.isfinite().all() for x in load_file("run/checkpoint.safetensors").values())
    (row,) = Run("run").metrics
    assert evaluated(capsys, "run")["loss"] == pytest.approx(row.test_loss, abs=1e-6)


def test_weights_that_overflow_in_the_last_step_are_not_saved(capsys):
    assert archdsl("train tiny.arch --data digits --epochs 1 --lr 1e29 -o run") == 1
    assert "keeps the checkpoint from before the first epoch" in capsys.readouterr().err
    assert not Path("run/weights.safetensors").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (f"{TRAIN} -o run", "already holds a run"),
        (f"{TRAIN} -o digits", "is not empty"),
        (f"{TRAIN} -o digits --resume", "is not empty"),
        (f"{TRAIN} -o tiny.arch", "is a file"),
        (f"{TRAIN} -o run --resume --epochs 3", "--epochs is 3 here, but 2 in the run"),
        (f"{TRAIN} -o run --resume --set width=4", "--set width is 4 here, but unset"),
        ("train resnet20 --resume run", "SPEC is resnet20 here"),
        ("train --resume run --data other", "not those that the run started with"),
        ("train --resume digits", "is not a training run"),
        ("train lenet5 --data digits", "lenet5.arch:"),
        (f"{TRAIN} --set classes=3", "returns 3, but the data has 10 classes"),
        (f"{TRAIN} --set input=2x8x8", "cannot be given the shape 2×8×8"),
        (f"{TRAIN} --set input=1x2x2 --batch-size 1", "batches of 1 cannot train"),
        (f"{TRAIN} --device cuda", "there is no device `cuda` here"),
        (f"{TRAIN} --weights run --freeze bdy", "did you mean `body`"),
        (f"{TRAIN} --weights run --freeze body --freeze head", "nothing to train"),
        (f"{TRAIN} --shift 8", "leaves nothing"),
        (f"{TRAIN} --weights absent.pt", "absent.pt"),
    ],
)
def test_a_refusal_changes_nothing(trained, workplace, capsys, line, message):
    write_idx(Path("other"), train=161)
    before = contents(workplace)
    assert archdsl(line) == 1
    assert message in capsys.readouterr().err
    assert contents(workplace) == before
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    "line",
    [
        *("train", "train tiny.arch", "train tiny.arch --resume -o run", f"{TRAIN} --resume"),
        *(f"{TRAIN} --epochs 0", f"{TRAIN} --lr nan", f"{TRAIN} --seed -1"),
        *("train --resume a -o b", "plot run -o curves.txt", f"{TRAIN} --freeze body"),
    ],
)
def test_a_wrong_call(line):
    assert archdsl(line) == 2


def test_a_run_in_progress_cannot_be_resumed_beside_it(trained, capsys):
    with run.locked(trained.folder):
        assert archdsl("train --resume run") == 1
    assert "another process is training in `run`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "line"),
    [
        (run.SETTINGS, "evaluate run"),
        (run.WEIGHTS, "evaluate run"),
        (run.CHECKPOINT, "train --resume run"),
        (run.CHECKPOINT, "plot run"),
        (run.IMAGES, "evaluate run"),
    ],
)
def test_a_damaged_file_is_named(trained, capsys, monkeypatch, name, line):
    monkeypatch.setattr(curves, "draw", draw)
    path = trained.folder / name
    path.write_bytes(path.read_bytes()[:-20])
    assert archdsl(line) == 1
    assert f"`{path}` is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "version"), [(run.SETTINGS, b'"format": 2'), (run.CHECKPOINT, b'_format":"1')]
)
def test_a_later_format_asks_for_an_upgrade(trained, capsys, name, version):
    path = trained.folder / name
    path.write_bytes(path.read_bytes().replace(version, version[:-1] + b"9"))
    assert archdsl("train --resume run") == 1
    assert "has format 9" in capsys.readouterr().err


@pytest.mark.parametrize("folder", sorted(STORED.glob("format*")), ids=lambda path: path.name)
def test_runs_of_every_format_still_open(folder, capsys):
    """Each was stopped after the first of 2 epochs. Add one for a new format; never edit one."""
    shutil.copytree(folder, "run")
    (row,) = Run("run").metrics
    assert evaluated(capsys, "run --data digits")["loss"] == pytest.approx(row.test_loss, abs=1e-4)
    assert archdsl("train --resume run --data digits") == 0
    first, second = Run("run").metrics
    assert first == row
    assert second.train_loss < row.train_loss


def test_a_plot_overlays_runs_and_keeps_their_names_as_text(trained, monkeypatch):
    monkeypatch.setattr(curves, "draw", draw)
    shutil.copytree("run", odd := "_a<b>&$x^$")
    assert archdsl("plot -o both.svg run", odd) == 0
    texts = set(ElementTree.parse("both.svg").getroot().itertext())
    accuracy = f"{trained.metrics[-1].test_accuracy:.2%}"
    assert {f"run: {accuracy}", f"{odd}: {accuracy}", "train", "test"} <= texts
    for name, magic in (("a.PNG", b"\x89PNG"), ("a.pdf", b"%PDF")):
        assert archdsl("plot run -o", name) == 0
        assert Path(name).read_bytes().startswith(magic)


VIT = """network Line(classes = 7) {
  input 1x8x8
  conv(8, 4, stride = 4, padding = valid) -> tokens -> class_token -> positions
  residual { layer_norm -> attention(2) }
  token(0) -> linear(classes)
}"""


def test_a_transformers_steps_are_those_of_its_textbook_loop_also_when_resumed():
    Path("vit.arch").write_text(VIT)
    line = "train vit.arch --data digits --batch-size 999 --shift 0 --warmup 0 --clip 0.1"
    stopped_after_an_epoch(f"{line} --weight-decay 3 --epochs 4 -o run")
    assert archdsl("train --resume run") == 0
    stored = Run("run")
    torch.manual_seed(0)
    model, data = stored.network.to_torch(plain=True), stored.settings.data
    decays = {
        p: name.endswith("weight") and p.dim() > 1 and not name.startswith(("class", "pos"))
        for name, p in model.named_parameters()
    }
    groups = [{"params": [p], "weight_decay": 3 * decay} for p, decay in decays.items()]
    optimizer = torch.optim.AdamW(groups, 0.001)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 4)
    pixels, labels = (torch.from_numpy(array[:160]) for array in pictures(197))
    for row in stored.metrics:
        inputs = (pixels[:, None] / 255 - data.mean[0]) / data.std[0]
        loss = F.cross_entropy(model(inputs), labels.long())
        assert row.train_loss == pytest.approx(loss.item(), abs=1e-5)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    torch.testing.assert_close(stored.to_torch()(inputs), model(inputs), rtol=0, atol=1e-4)


LAYERS = """import torch
class Gain(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(channels))
    def forward(self, x):
        return x * self.gain
"""


def test_a_layer_of_ones_own_trains_resumes_and_is_never_run_unasked(capsys, monkeypatch):
    Path("model.py").write_text(LAYERS)
    Path("own.arch").write_text(
        "extern gain\nnetwork Own {\n input 1x8x8\n flatten -> gain -> linear(10)\n}"
    )
    line = "train own.arch --data digits --epochs 2 -o run"
    assert archdsl(line) == 1
    assert "--layers" in capsys.readouterr().err and not Path("run").exists()
    stopped_after_an_epoch(f"{line} --layers model.py")
    assert archdsl("train --resume run") == archdsl("evaluate run") == 1
    assert archdsl("train --resume run --layers model.py") == 0
    accuracy = evaluated(capsys, "run --layers run/own_layers.py")["accuracy"]
    assert accuracy == pytest.approx(Run("run").metrics[-1].test_accuracy, abs=1e-6)
    assert archdsl("predict run --layers model.py", write_folder(Path("new"), each=1)) == 0
    monkeypatch.syspath_prepend("run")
    model = runpy.run_path("run/model.py")["Own"]()
    model.load_state_dict(load_file("run/weights.safetensors"))
    assert (model.gain1.gain != 1).any()
