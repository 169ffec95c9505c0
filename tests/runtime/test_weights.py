"""`import_weights` loads what fits, says what it left out, and refuses the rest untouched."""

import argparse
import copy
import os
import re

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support.references import error, images, randomise
from torch import nn
from torchvision import models

import archdsl
from archdsl import ArchError, import_weights

X = images(3, 40, 40)
SMALL = """
network Small(classes = 5, last = 2) {
  input 3x40x40
  stem: conv(8, 3, bias = false) -> bn -> relu
  stage layer1: 11 x basic(8)
  stage layer2: last x bottleneck(2, stride = 2)
  head: global_avg_pool -> flatten -> linear(classes)
}
"""


class Reference(nn.Module):
    """Its shortcut has the shapes of its last branch layer, and `layer1.10` sorts before `.2`."""

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8)
        self.layer1 = nn.Sequential(*[models.resnet.BasicBlock(8, 8) for _ in range(11)])
        down = nn.Sequential(nn.Conv2d(8, 8, 1, stride=2, bias=False), nn.BatchNorm2d(8))
        self.layer2 = nn.Sequential(
            models.resnet.Bottleneck(8, 2, 2, down), models.resnet.Bottleneck(8, 2)
        )
        self.fc = nn.Linear(8, 5)

    def features(self, x):
        return self.layer2(self.layer1(self.bn1(self.conv1(x)).relu()))

    def forward(self, x):
        return self.fc(self.features(x).mean((2, 3)))


@pytest.fixture(scope="module")
def reference():
    return randomise(Reference(), X)


@pytest.fixture
def state(reference):
    return dict(reference.state_dict())


def small(**arguments):
    return archdsl.parse(SMALL, **arguments).to_torch().eval()


def by_name(state):
    return dict(sorted(state.items()))


def prefixed(prefix):
    return lambda state: {prefix + key: value for key, value in state.items()}


def assert_refused(model, checkpoint, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ArchError, match=message):
        import_weights(model, checkpoint, **options)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())


FORMS = {
    "as it is": dict,
    "sorted": by_name,
    "reversed": lambda state: dict(reversed(state.items())),
    "one layer moved to the end": lambda state: dict(
        sorted(state.items(), key=lambda item: item[0].startswith("layer1.3."))
    ),
    "data parallel": prefixed("module."),
    "compiled, data parallel and sorted": lambda s: by_name(prefixed("module._orig_mod.")(s)),
    "inside another module": prefixed("net."),
    "no counters": lambda state: {k: v for k, v in state.items() if "tracked" not in k},
    "doubles": lambda state: {k: v.double() for k, v in state.items()},
    "wrapped": lambda state: {"epoch": 3, "best": torch.tensor(0.9), "state_dict": state},
    "wrapped in any key": lambda state: {"net": state, "optimizer": {"state": {0: {}}}},
    "beside an average": lambda state: {"ema": {"w": torch.ones(1)}, "model": state},
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_that_people_save(form, reference, state):
    model = small()
    report = import_weights(model, FORMS[form](state))
    assert error(model(X), reference(X)) < 1e-5
    assert (report.fresh, report.unused) == ((), ())


def test_files(tmp_path, reference, state):
    torch.save({"args": argparse.Namespace(lr=0.1), "state_dict": state}, tmp_path / "a.pth.tar")
    save_file(state, tmp_path / "a.safetensors")
    stored = tmp_path / "a.safetensors"
    for checkpoint in (str(tmp_path / "a.pth.tar"), stored, load_file(stored)):
        model = small()
        import_weights(model, checkpoint)
        assert error(model(X), reference(X)) < 1e-5


def test_our_own_checkpoint_goes_by_name():
    text = "network N {\ninput 4\nz: linear(4) -> relu\nm: linear(4) -> relu\na: linear(4)\n}"
    source, model = (archdsl.parse(text).to_torch(plain) for plain in (True, False))
    import_weights(nn.DataParallel(model), by_name(source.state_dict()))
    assert torch.equal(model(images(4)), source(images(4)))


def test_the_model_keeps_its_own_tensors_and_their_type(state):
    model = small().double()
    before = list(model.parameters())
    import_weights(model, state)
    assert all(
        a is b and a.dtype == torch.double for a, b in zip(before, model.parameters(), strict=True)
    )


def test_keys_of_the_first_densenet_checkpoints():
    reference = randomise(models.DenseNet(4, (2, 11, 2, 2), 8), X)
    old = {
        re.sub(r"(denselayer\d+\.(norm|conv))", r"\1.", key): value
        for key, value in reference.state_dict().items()
        if "tracked" not in key
    }
    model = archdsl.load("densenet121", growth=4, blocks=[2, 11, 2, 2]).to_torch().eval()
    import_weights(model, old)
    assert error(model(X), reference(X)) < 1e-5


def test_a_convolution_over_the_whole_map_fills_a_linear():
    reference = nn.Sequential(nn.Conv2d(3, 6, 40), nn.ReLU(), nn.Conv2d(6, 2, 1), nn.Flatten())
    text = "network N {\ninput 3x40x40\nflatten -> linear(6) -> relu -> linear(2)\n}"
    model = archdsl.parse(text).to_torch()
    import_weights(model, reference.state_dict())
    assert error(model(X), reference(X)) < 1e-4


@pytest.mark.parametrize("form", [dict, by_name])
class TestOnRequest:
    def test_another_class_count(self, form, state):
        model = small(classes=3)
        assert_refused(model, form(state), r"`fc.weight` \(5×8\)(?s:.*)new_head=True")
        head = model.head.linear1.weight.clone()
        report = import_weights(model, form(state), new_head=True)
        assert report.fresh == ("head.linear1.weight", "head.linear1.bias")
        assert set(report.unused) == {"fc.weight", "fc.bias"}
        assert "left as they were: head.linear1.weight" in str(report)
        assert torch.equal(model.head.linear1.weight, head)
        assert torch.equal(model.layer2[1].conv3.weight, state["layer2.1.conv3.weight"])

    def test_a_checkpoint_without_a_head(self, form, state):
        del state["fc.weight"], state["fc.bias"]
        assert_refused(small(), form(state), "nothing for the model's `head.linear1.weight`")
        assert len(import_weights(small(), form(state), new_head=True).fresh) == 2

    def test_a_new_head_excuses_nothing_else(self, form, state):
        assert_refused(small(last=3), form(state), "layer2.2.conv1.weight", new_head=True)

    def test_other_input_channels(self, form, state):
        model = small(input="1x40x40")
        assert_refused(model, form(state), "fresh='stem.conv1'")
        report = import_weights(model, form(state), fresh="stem.conv1")
        assert (report.fresh, report.unused) == (("stem.conv1.weight",), ("conv1.weight",))
        assert_refused(model, form(state), "no weights under `stem.conv`", fresh=["stem.conv"])

    def test_a_backbone(self, form, reference, state):
        whole = small()
        import_weights(whole, state)
        for checkpoint in (state, whole.state_dict()):
            model = archdsl.parse(SMALL).backbone("layer1", "layer2").to_torch().eval()
            assert_refused(model, form(checkpoint), "backbone=True")
            assert len(import_weights(model, form(checkpoint), backbone=True).unused) == 2
            assert error(model(X)[1], reference.features(X)) < 1e-5

            first = archdsl.parse(SMALL).backbone("layer1").to_torch()
            import_weights(first, form(checkpoint), backbone=True)
            assert torch.equal(first.stem.bn1.bias, state["bn1.bias"])

            shorter = archdsl.parse(SMALL, last=1).backbone("layer2").to_torch()
            assert_refused(shorter, form(checkpoint), "layer2.1.*stage lacks", backbone=True)

    def test_a_backbone_under_a_head_of_ones_own(self, form, state):
        text = SMALL.replace("head: ", "head: conv(6, 3) -> bn -> relu -> ")
        model = archdsl.parse(text).to_torch()
        report = import_weights(model, form(state), backbone=True, fresh="head")
        assert {key.split(".")[0] for key in report.fresh} == {"head"}


FAULTS = {
    "layer2.1.conv2.weight": (torch.ones(2, 2, 1, 1), r"`layer2.1.conv2.weight` \(2×2×1×1\)"),
    "layer1.4.bn2.running_var": (torch.ones(7), "layer1.4.bn2.running_var"),
    "layer1.2.conv1.bias": (torch.ones(8), "`layer1.2.conv1.bias` .* has no place"),
    "layer1.5.bn1.bias": (None, "`layer1.5.bn1` has no `bias`"),
    "layer1.6.conv2.weight": (None, "model's `layer1.6.conv2.weight`"),
    "extra.weight": (torch.ones(3, 3), "`extra.weight` .* has no place"),
    "fc.weight": (torch.ones(8, 5), r"`fc.weight` \(8×5\)"),
    "fc.bias": (torch.ones(5, dtype=torch.int8), "`fc.bias` holds torch.int8"),
    "layer2.1.bn3.bias": (torch.ones(8, device="meta"), "not an ordinary tensor"),
    "layer2.1.bn3.num_batches_tracked": (torch.ones(2), "num_batches_tracked"),
    "module.fc.bias": (torch.ones(5), "name the same tensor"),
}


@pytest.mark.parametrize("form", [dict, by_name])
@pytest.mark.parametrize("key", FAULTS)
def test_a_fault_is_named_and_changes_nothing(key, form, state):
    value, message = FAULTS[key]
    state[key] = value
    assert_refused(small(), form({k: v for k, v in state.items() if v is not None}), message)


def test_two_possible_orders_are_refused():
    layers = {name: nn.Linear(4, 4) for name in ("encode", "decode")}
    state = nn.ModuleDict(layers).state_dict()
    model = archdsl.parse("network N {\ninput 4\nlinear(4) -> relu -> linear(4)\n}").to_torch()
    assert_refused(model, by_name(state), "could be the checkpoint's `decode.weight` or `encode")
    assert import_weights(model, state).loaded["linear1.weight"] == "encode.weight"


def test_many_possible_orders_are_refused_without_trying_all():
    state = {f"{'x' * i}.weight": torch.ones(4, 4) for i in range(1, 61)}
    text = "network N {\ninput 4\nstage s: 60 x linear(4, bias = false) -> relu\n}"
    assert_refused(archdsl.parse(text).to_torch(), state, "could be")


def test_a_shortcut_registered_first_is_not_taken_for_the_branch():
    text = "network N {\ninput 3x8x8\nresidual(shortcut = conv(4, 1)) { conv(4, 1) -> relu }\n}"
    state = nn.ModuleDict({n: nn.Conv2d(3, 4, 1) for n in ("proj", "main")}).state_dict()
    report = import_weights(archdsl.parse(text).to_torch(), state)
    assert report.loaded["conv1.weight"] == "main.weight"


def test_what_is_no_checkpoint(tmp_path, reference, state):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    model = small()
    torch.save({"state_dict": state, "extra": Payload()}, tmp_path / "code.pth")
    assert_refused(model, tmp_path / "code.pth", "not a checkpoint of tensors")
    assert not (tmp_path / "ran").exists()
    for name in ("empty.pth", "empty.safetensors"):
        (tmp_path / name).touch()
        assert_refused(model, tmp_path / name, "cannot read the checkpoint")
    assert_refused(model, tmp_path / "missing.pth", "no checkpoint file")
    assert_refused(model, tmp_path, "holds 3 checkpoints")
    assert_refused(model, {}, "no tensors")
    assert_refused(model, {"student": state, "teacher": state}, "several networks")


def test_what_is_no_model(state):
    with pytest.raises(ArchError, match="to_torch"):
        import_weights(archdsl.parse(SMALL), state)
    with pytest.raises(ArchError, match="meta device"):
        import_weights(small().to("meta"), state)


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "resnet50.a1_in1k", "densenet121.tv_in1k"])
@torch.no_grad()
def test_pretrained_weights_give_timms_logits_on_a_photograph(name):
    from huggingface_hub import hf_hub_download
    from PIL import Image
    from skimage import data

    try:
        path = hf_hub_download(f"timm/{name}", "model.safetensors")
    except OSError as reason:
        pytest.skip(f"the model hub cannot be reached: {reason}")
    reference = timm.create_model(name, checkpoint_path=path).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    cat = prepare(Image.fromarray(data.chelsea()))[None]

    model = archdsl.load(name.split(".")[0]).to_torch().eval()
    import_weights(model, path)
    torch.testing.assert_close(model(cat), reference(cat), rtol=0, atol=1e-4)
    assert 281 <= model(cat).argmax() <= 285  # ImageNet's five house cats.
