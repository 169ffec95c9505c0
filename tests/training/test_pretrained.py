"""`archdsl train --weights`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from support.training import archdsl, result, stopped_after_an_epoch, write_folder

from archdsl import load
from archdsl.training import Run
from archdsl.training.pretrained import image_size

TRAIN = "train tiny.arch --batch-size 6 --epochs 1"


@pytest.fixture
def source(monkeypatch):
    """A model for RGB and 7 classes, which a stand-in for Hugging Face serves as `owner/tiny`."""
    torch.manual_seed(5)
    model = load("tiny.arch").to_torch()
    Path("served").mkdir()
    save_file(model.state_dict(), "served/model.safetensors")
    stated = {"mean": [0.4, 0.5, 0.6], "std": [0.1, 0.2, 0.3]}
    Path("served/config.json").write_text(json.dumps({"pretrained_cfg": stated}))
    served = {"owner/tiny": "served"}
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: served[name])
    write_folder(Path("pets"))
    return model


def test_a_hub_name_is_all_that_grey_images_of_other_classes_need(source):
    assert archdsl(f"{TRAIN} --data pets --weights owner/tiny --lr 0 -o run") == 0
    data, recipe = Run("run").settings.data, Run("run").settings.recipe
    assert (data.shape, data.mean, data.std) == ((1, 16, 16), (0.5,), (0.2,))
    assert (recipe.weights, recipe.new_head) == ("owner/tiny", True)
    ours, grey = Run("run").to_torch(), torch.rand(2, 1, 16, 16)
    torch.testing.assert_close(ours.body.conv1(grey), source.body.conv1(grey.expand(-1, 3, -1, -1)))
    torch.testing.assert_close(*(list(m.body.basic1.parameters()) for m in (ours, source)))


def test_colour_has_the_sources_normalisation_and_a_bare_file_the_datas(source):
    torch.save(source.state_dict(), "bare.pt")
    line = f"{TRAIN} --data pets --set input=3x8x8"
    assert archdsl(f"{line} --weights owner/tiny -o hub") == archdsl(f"{line} -o scratch") == 0
    assert archdsl(f"{line} --weights bare.pt -o bare") == 0
    assert Run("hub").settings.data.std == (0.1, 0.2, 0.3)
    assert Run("bare").settings.data.std == Run("scratch").settings.data.std


@pytest.mark.parametrize("weights", ["first", "first/weights.safetensors"])
def test_a_run_keeps_its_head_only_for_the_same_classes(weights):
    write_folder(Path("pets"))
    write_folder(Path("fish"), ("cod", "eel"), skip=10)
    assert archdsl(f"{TRAIN} --data pets --set input=1x12x12 -o first") == 0
    first = Run("first")
    for data, same in (("pets", True), ("fish", False)):
        assert archdsl(f"{TRAIN} --data {data} --weights {weights} --lr 0 --seed 1 -o {data}2") == 0
        ours, theirs = Run(f"{data}2").to_torch(), first.to_torch()
        torch.testing.assert_close(list(ours.body.parameters()), list(theirs.body.parameters()))
        assert torch.equal(ours.head.linear1.weight, theirs.head.linear1.weight) == same
        record = Run(f"{data}2").settings.data
        assert (record.shape, record.mean) == ((1, 12, 12), first.settings.data.mean)


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ("--freeze backbone", {"head.linear1"}),
        ("--freeze backbone --fresh body.conv1", {"body.conv1", "head.linear1"}),
        ("--freeze body.basic1 --freeze body.conv1", {"body.bn1", "head.linear1"}),
    ],
)
def test_frozen_layers_keep_their_weights_and_statistics(source, options, changed):
    line = f"{TRAIN} --data pets --set input=3x8x8 --weights served --weight-decay 0.1"
    assert archdsl(f"{line} {options} -o run") == 0
    before, after = source.state_dict(), Run("run").to_torch().state_dict()
    assert {k.rpartition(".")[0] for k in after if not torch.equal(before[k], after[k])} == changed


def test_fine_tuning_resumes_to_the_same_bits_without_its_source(source):
    line = f"{TRAIN} --epochs 2 --data pets --weights served --freeze body.basic1 --resume -o"
    assert archdsl(line, "whole") == 0
    stopped_after_an_epoch(line, "broken")
    Path("served").rename("gone")
    assert archdsl(line, "broken") == 0
    assert result("broken") == result("whole")


@pytest.mark.parametrize(
    ("size", "own", "expected"),
    [
        ((28, 28), (224, 224), (84, 84)),
        ((32, 48), (224, 224), (64, 96)),
        ((96, 96), (224, 224), (96, 96)),
        ((28, 28), (32, 32), (28, 28)),
        ((48, 48), (32, 32), (48, 48)),
        (None, (224, 224), (224, 224)),
    ],
)
def test_small_images_are_enlarged_but_not_past_the_specs_size(size, own, expected):
    assert image_size(size, own, None) == expected


def test_a_new_classifier_replaces_a_projection_head(source, capsys):
    body = {k: v for k, v in source.state_dict().items() if not k.startswith("head")}
    width = source.head.linear1.in_features
    head = torch.nn.Sequential(
        torch.nn.Linear(width, 9), torch.nn.BatchNorm1d(9), torch.nn.Linear(9, 6)
    )
    query = body | head.state_dict(prefix="fc.")
    state = {f"encoder_q.{k}": v for k, v in query.items()}
    torch.save(state | {f"encoder_k.{k}": v + 1 for k, v in query.items()}, "moco.pth")
    line = f"{TRAIN} --data pets --set input=3x8x8 --lr 0"
    assert archdsl(f"{line} --weights moco.pth#encoder_q -o run") == 0
    assert "unused: encoder_q.fc.0.weight" in capsys.readouterr().err
    ours = Run("run").to_torch()
    torch.testing.assert_close(*(list(m.body.parameters()) for m in (ours, source)))
