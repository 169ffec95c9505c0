"""`import_weights` loads what fits, says what it left out, and refuses the rest untouched."""

import argparse
import copy
import re

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from support.references import error, images, randomise
from support.weights import SMALL, X, assert_refused, built, by_name, prefixed, small
from torch import nn
from torchvision import models

import archdsl
from archdsl import ArchError, import_weights
from archdsl.runtime.weights import command_hints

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


def test_what_is_no_model(state):
    with pytest.raises(ArchError, match="to_torch"):
        import_weights(archdsl.parse(SMALL), state)
    with pytest.raises(ArchError, match="meta device"):
        import_weights(small().to("meta"), state)


def test_a_failure_in_the_last_tensor_leaves_a_tied_model_as_it_was():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    other = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    assert_refused(model, other, "`0.weight` and `1.weight` are one tensor")


def test_the_models_own_tensors_can_trade_places():
    model = built("a: linear(4) -> relu\nb: linear(4)")
    before = copy.deepcopy(model)
    import_weights(model, model, keys={"a": "b", "b": "a"})
    assert torch.equal(model.a.linear1.weight, before.b.weight)
    assert torch.equal(model.b.weight, before.a.linear1.weight)


@pytest.mark.parametrize("form", [dict, by_name])
@pytest.mark.parametrize("channels", [1, 2, 3, 4, 6])
def test_a_first_convolution_is_fitted_to_other_channels(channels, form, reference, state):
    model = small(input=f"{channels}x40x40")
    report = import_weights(model, form(state), adapt=True)
    assert report.adapted == ("stem.conv1.weight",) * (channels != 3)
    fewer = min(channels, 3)
    ours, theirs = (X[:, [i % fewer for i in range(n)]] for n in (channels, 3))
    assert error(model(ours), reference(theirs)) < 1e-4


@pytest.mark.parametrize("channels", [1, 6])
def test_it_is_fitted_as_timm_fits_it(channels, state):
    model = small(input=f"{channels}x40x40")
    import_weights(model, state, adapt=True)
    expected = timm.models.adapt_input_conv(channels, state["conv1.weight"].clone())
    torch.testing.assert_close(model.stem.conv1.weight.detach(), expected)


def test_adapt_excuses_nothing_else(state):
    state["conv1.weight"] = torch.ones(8, 3, 5, 5)
    assert_refused(small(input="1x40x40"), state, "does not fit", adapt=True)
    grouped = built("conv(4, 3, groups = 2)", "4x8x8")
    assert_refused(grouped, nn.Conv2d(3, 4, 3), "does not fit", adapt=True)


@pytest.mark.parametrize(
    ("arguments", "flags", "hint"),
    [
        ({"classes": 3}, ["--new-head"], "for another number of classes, pass --new-head"),
        ({"classes": 3}, [], "different networks from this layer on"),
        ({"input": "1x40x40"}, ["--fresh"], "to leave it as it is, pass --fresh stem.conv1"),
        ({"input": "1x40x40"}, ["--adapt"], "the model's input channels, pass --adapt"),
    ],
)
def test_a_commands_hints_name_only_its_flags(arguments, flags, hint, state):
    with pytest.raises(ArchError) as caught, command_hints(*flags):
        import_weights(small(**arguments), state)
    said = caught.value.diagnostics[0].hint
    assert said.endswith(hint) and "=" not in said
    assert re.findall(r"--[\w-]+", said) == flags
