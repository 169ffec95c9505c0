"""Files, folders and names, as people have them."""

import argparse
import collections
import datetime
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file, save_model
from support.references import error
from support.weights import X, assert_refused, small
from torch import nn

import archdsl
from archdsl import ArchError, import_weights
from archdsl.runtime.weights import command_hints

RUN = Path(__file__).parents[2] / "training" / "stored" / "format1"
IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Settings(dict):
    pass


class Touches:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.fixture
def loads(reference):
    def check(checkpoint, **options):
        report = import_weights(model := small(), checkpoint, **options)
        assert error(model(X), reference(X)) < 1e-5
        return report

    return check


@pytest.mark.parametrize("zipped", [True, False])
def test_harmless_values_beside_the_weights(zipped, tmp_path, state, loads):
    extras = {
        "best": np.mean([0.5, 0.7]),
        "history": np.arange(5.0),
        "args": argparse.Namespace(out=Path("runs"), seed=np.int64(1)),
        "counts": collections.defaultdict(dict, a={}),
        "when": datetime.datetime(2020, 1, 1),
        "recent": collections.deque([1.0, 2.0], 5),
        "settings": Settings(lr=0.1),
        "random": np.random.get_state(),
        "optimizer": {"class": torch.optim.SGD, "state": {0: {"step": torch.ones(1)}}},
        "steps": range(3),
        "seen": frozenset([1]),
    }
    if zipped:
        extras["criterion"] = nn.CrossEntropyLoss(torch.ones(5))
    allowed = torch.serialization.get_safe_globals()
    torch.save({"net": state, **extras}, tmp_path / "a.pth", _use_new_zipfile_serialization=zipped)
    assert loads(tmp_path / "a.pth").beside == tuple(extras)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


def test_no_code_runs(tmp_path, reference, state, loads):
    mark, path = tmp_path / "ran", tmp_path / "a.pth"
    torch.save({"state_dict": state, "extra": Touches(open, (str(mark), "w"))}, path)
    loads(path)
    torch.save({"state_dict": state, "extra": Touches(os.mkdir, (str(mark),))}, path)
    assert_refused(small(), path, "not a checkpoint of tensors")
    assert not mark.exists()
    for saved in (reference, {"net": reference, "epoch": 1}, small()):
        torch.save(saved, path)
        assert_refused(small(), path, r"pickled model(?s:.*)state_dict\(\)")


def test_a_list_around_the_state_dict(tmp_path, state, loads):
    torch.save([state, {"state": {}, "param_groups": []}, 3], tmp_path / "a.pth")
    assert loads(tmp_path / "a.pth").beside == ("1", "2")


def test_safetensors_under_another_name(tmp_path, state, loads):
    save_file(state, tmp_path / "blob")
    loads(tmp_path / "blob")


def test_what_torch_cannot_read_safely_is_refused_with_cause_and_cure(tmp_path, state, loads):
    path = tmp_path / "a.pth"
    path.write_bytes(pickle.dumps(state, 4))
    assert_refused(small(), path, "pickle protocol 4")
    with tarfile.open(old := tmp_path / "old.pth", "w") as archive:
        archive.add(path, "pickle")
    assert_refused(small(), old, "is a tar file(?s:.*)weights_only=False")
    for protocol, zipped in [(4, True), (5, True), (4, False)]:
        torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        assert_refused(small(), path, f"pickle protocol {protocol}(?s:.*)weights_only=False")
    torch.save(torch.load(path, weights_only=False), path)
    loads(path)
    os.truncate(path, 5000)
    assert_refused(small(), path, "its end is missing")


def tied(names, width, bias):
    """Three layers, of which the first and the last have one weight."""
    layers = [nn.Linear(width, 4, bias), nn.Linear(4, 4, bias), nn.Linear(width, 4, bias)]
    layers[2].weight = layers[0].weight
    return nn.ModuleDict(zip(names.split(), layers, strict=True))


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("names", "width", "way"),
    [
        ("stem body head", 4, "save_model"),
        ("fc8 fc9 fc10", 4, "save_model"),
        ("stem body head", 4, "named_parameters"),
        ("embed mix decode", 9, "named_parameters"),
    ],
)
def test_a_tied_weight_that_is_saved_once(names, width, way, bias, tmp_path):
    source = tied(names, width, bias)
    save_model(source, path := tmp_path / "a.safetensors")
    checkpoint = path if way == "save_model" else dict(source.named_parameters())
    model, again = (tied("stem body head", width, bias) for _ in range(2))
    report = import_weights(model, checkpoint)
    import_weights(again, checkpoint, keys=report.loaded)
    assert report.fresh == report.unused == ()
    for filled in (model, again):
        torch.testing.assert_close(*(list(m.state_dict().values()) for m in (filled, source)))


def test_a_tied_weight_is_not_guessed_at():
    checkpoint = dict(tied("embed mix decode", 4, False).named_parameters())
    assert_refused(tied("stem body head", 4, False), checkpoint, "could be the checkpoint")


@pytest.mark.parametrize("start", ["hf:", "hf-hub:", "hf_hub:", "https://huggingface.co/"])
def test_a_hub_name_as_people_paste_it(start, tmp_path, state, loads, monkeypatch):
    save_file(state, tmp_path / "model.safetensors")
    served = {"owner/small": tmp_path}
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **_: served[name])
    loads(f"{start}owner/small")


def test_averaged_weights_are_named_and_can_be_chosen(tmp_path, state, loads):
    other = {key: value + 1 for key, value in state.items()}
    torch.save({"ema": other, "net": state}, path := tmp_path / "raw.pth")
    assert "also in the checkpoint: ema" in str(loads(path))
    torch.save({"state_dict": other, "state_dict_ema": state}, path := tmp_path / "a#1.pth")
    assert import_weights(small(), path).beside == ("state_dict_ema",)
    assert loads(f"{path}#state_dict_ema").beside == ("state_dict",)
    loads(path, prefix="state_dict_ema")


def test_a_command_chooses_a_network_in_the_name(state):
    with pytest.raises(ArchError, match="add `#student` to the name"), command_hints():
        import_weights(small(), {"student": state, "teacher": state})


@pytest.mark.parametrize(
    ("stem", "suffix", "save"),
    [("model", "safetensors", save_file), ("pytorch_model", "bin", torch.save)],
)
def test_shards(stem, suffix, save, tmp_path, state, loads):
    names = [f"{stem}-{n:05}-of-00003.{suffix}" for n in (1, 2, 3)]
    places = {key: names[3 * n // len(state)] for n, key in enumerate(state)}
    for name in names:
        save({key: state[key] for key in state if places[key] == name}, tmp_path / name)
    loads(tmp_path)
    index = tmp_path / f"{stem}.{suffix}.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    for source in (tmp_path, index, tmp_path / names[1]):
        loads(source)
    (tmp_path / names[2]).unlink()
    assert_refused(small(), tmp_path, f"shard `.*{names[2]}` is missing")
    index.write_text(json.dumps({"weight_map": {"a": "../other.bin"}}))
    assert_refused(small(), tmp_path, "not in its folder")


STATED = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}


@pytest.mark.parametrize(
    ("name", "config", "expected"),
    [
        ("config.json", {"pretrained_cfg": {"mean": IMAGENET[0], "std": IMAGENET[1]}}, IMAGENET),
        ("config.json", {"hidden_sizes": [8]}, None),
        ("preprocessor_config.json", STATED, ((0.5,) * 3, (0.25,) * 3)),
        ("preprocessor_config.json", STATED | {"do_normalize": False}, ((0,) * 3, (1,) * 3)),
        (
            "preprocessor_config.json",
            STATED | {"rescale_factor": 2 / 255},
            ((0.25,) * 3, (0.125,) * 3),
        ),
    ],
)
def test_a_folder_states_its_normalisation(name, config, expected, tmp_path, state, loads):
    save_file(state, tmp_path / "model.safetensors")
    torch.save(state, tmp_path / "unrelated.pth")
    (tmp_path / name).write_text(json.dumps(config))
    assert loads(tmp_path).normalisation == expected
    assert loads(tmp_path / "model.safetensors").normalisation == expected
    assert loads(tmp_path / "unrelated.pth").normalisation is None


def test_a_run(tmp_path):
    from archdsl.training.run import Run

    trained = Run(RUN).to_torch()
    for source in (RUN, RUN / "weights.safetensors", RUN / "checkpoint.safetensors"):
        report = import_weights(model := Run(RUN).network.to_torch(), source)
        torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)
        assert report.normalisation == ((0.4798,), (0.2636,))
    shutil.copy(RUN / "run.json", tmp_path)
    assert_refused(model, tmp_path, "written after each epoch")


def test_what_is_no_checkpoint(tmp_path):
    model = small()
    assert_refused(model, tmp_path, "no checkpoint file in")
    for name, text, message in [
        ("empty.pth", "", "cannot read the checkpoint"),
        ("empty.safetensors", "", "cannot read the checkpoint"),
        ("pointer.bin", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", "{}", "not the index"),
    ]:
        (tmp_path / name).write_text(text)
        assert_refused(model, tmp_path / name, message)
    assert_refused(model, tmp_path, "holds 3 checkpoints")
    assert_refused(model, {}, "no tensors")
    assert_refused(model, torch.ones(1), "is a Tensor")


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("runs/frist", "did you mean `first`"),
        ("runs/other", "write `hf:runs/other`"),
        ("models/best.pth", ""),
        ("./models/best", ""),
        ("best", ""),
        ("", ""),
        (Path("models/best"), ""),
    ],
)
def test_a_mistyped_path_is_not_sought_on_the_hub(name, hint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        huggingface_hub, "snapshot_download", lambda *_, **__: pytest.fail("sought")
    )
    Path("runs/first").mkdir(parents=True)
    assert_refused(small(), name, f"no checkpoint file or folder at `{name}`(?s:.*){hint}")


def test_a_name_that_may_be_either_is_reported_as_both(monkeypatch):
    def offline(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    assert_refused(small(), "rnus/first", "no checkpoint file or folder at `rnus/first`, and it")


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("resnet18", "timm/resnet18.a1_in1k"),
        ("resnet50", "timm/resnet50.a1_in1k"),
        ("densenet121", "timm/densenet121.tv_in1k"),
        ("resnet50", "microsoft/resnet-50"),
    ],
)
@torch.no_grad()
def test_pretrained_weights_give_timms_logits_on_a_photograph(spec, name):
    from PIL import Image
    from skimage import data

    twin = name if name.startswith("timm/") else "timm/resnet50.a1_in1k"  # Microsoft's are these.
    try:
        path, _ = (huggingface_hub.hf_hub_download(n, "model.safetensors") for n in (twin, name))
    except OSError as reason:
        pytest.skip(f"the model hub cannot be reached: {reason}")
    reference = timm.create_model(twin.removeprefix("timm/"), checkpoint_path=path).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    cat = prepare(Image.fromarray(data.chelsea()))[None]

    model = archdsl.load(spec).to_torch().eval()
    assert import_weights(model, name).normalisation == IMAGENET
    torch.testing.assert_close(model(cat), reference(cat), rtol=0, atol=1e-4)
    assert 281 <= model(cat).argmax() <= 285  # ImageNet's five house cats.
