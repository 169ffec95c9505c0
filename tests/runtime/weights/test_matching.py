"""Which evidence settles a match: names, the file's order, shapes, or the caller's word."""

import pytest
import timm
import torch
from support.references import error, images, randomise
from support.weights import SMALL, X, assert_refused, built, by_name, prefixed, small
from torch import nn
from torchvision import models

import archdsl
from archdsl import import_weights

forms = pytest.mark.parametrize("form", [dict, by_name])


def linears(*names, width=4):
    return {
        f"{name}.{key}": value
        for name in names
        for key, value in nn.Linear(4, width).state_dict().items()
    }


def taken(model, state, **options):
    loaded = import_weights(model, state, **options).loaded
    return [name.removesuffix(".weight") for name in loaded.values() if name.endswith("weight")]


def chain(*labels):
    return built("\n".join(f"{label}: linear(4)" for label in labels))


@forms
def test_names_that_agree_after_a_prefix_settle_it(form):
    source, model = (archdsl.load("unet", width=2).to_torch() for _ in range(2))
    report = import_weights(model, form(prefixed("model.")(source.state_dict())))
    assert all(theirs == f"model.{ours}" for ours, theirs in report.loaded.items())
    wrapped = nn.ModuleDict({"body": chain("z", "a")})
    assert taken(wrapped, form(linears("net.a", "net.z"))) == ["net.z", "net.a"]


@forms
@pytest.mark.parametrize("names", [("mu", "logvar"), ("fc_mu", "fc_logvar"), ("muHead", "other")])
def test_a_shared_word_comes_before_order(names, form):
    state = linears("encoder") | linears(*names[::-1], width=2)
    model = built("body: linear(4)\nmu: linear(2)\nlogvar: body -> linear(2)\noutput mu, logvar")
    assert taken(model, form(state)) == ["encoder", *names]


def test_layers_of_one_name_and_other_shapes_do_not_trade_places():
    model = built("body: linear(4)\nmu: linear(2)\nlogvar: body -> linear(3)\noutput mu, logvar")
    state = linears("encoder") | linears("logvar", width=2) | linears("mu", width=3)
    assert_refused(model, state, "mu")


def test_a_common_word_may_be_drawn_around_other_layers():
    model = built("first: linear(4)\nblock: linear(4) -> linear(2)")
    state = linears("init_block", "middle") | linears("out", width=2)
    assert taken(model, state) == ["init_block", "middle", "out"]


def test_a_decoder_may_count_down():
    state = linears("dec3", "dec2", "dec1")
    assert taken(chain("a", "b", "c"), state) == ["dec3", "dec2", "dec1"]
    assert_refused(chain("a", "b", "c"), by_name(state), "could be the checkpoint's `dec")
    state = by_name(linears("up2", "up1", "out"))
    assert taken(chain("up2", "up1", "head"), state) == ["up2", "up1", "out"]


@pytest.mark.parametrize("names", [("fc2", "fc1", "fc3"), ("fc3", "fc2", "fc1")])
def test_numbers_against_the_files_order_are_refused(names):
    assert_refused(chain("a", "b", "c"), linears(*names), "could be")
    assert taken(chain("a", "b", "c"), by_name(linears(*names))) == ["fc1", "fc2", "fc3"]


@forms
def test_two_lists_that_may_run_in_step(form):
    state = form(linears("filters.0", "filters.1", "gates.0", "gates.1"))
    assert_refused(built("stage s: 2 x (linear(4) -> linear(4))"), state, "could be")
    model = built("stage filters: 2 x linear(4)\nstage rest: 2 x linear(4)")
    assert taken(model, state) == ["filters.0", "filters.1", "gates.0", "gates.1"]


def test_a_norm_before_its_convolution_is_another_network():
    source = nn.ModuleDict({"norm": nn.BatchNorm2d(4), "mix": nn.Conv2d(4, 4, 3)})
    assert_refused(built("conv(4, 3) -> bn", "4x8x8"), source, "same but in another order")


def test_convolutions_listed_before_all_norms():
    layers = {f"conv{n}": nn.Conv2d(4, 4, 3) for n in (1, 2)}
    source = nn.ModuleDict(layers | {f"bn{n}": nn.BatchNorm2d(4) for n in (1, 2)})
    model = built("stage s: 2 x (conv(4, 3) -> bn)", "4x8x8")
    assert taken(model, source) == ["conv1", "bn1", "conv2", "bn2"]


def test_a_sorted_inception_is_truly_ambiguous():
    """Its 1×1 and pooled branches have the same shapes, so either order is an Inception."""
    source = randomise(models.inception.InceptionC(8, 4), x := images(8, 9, 9))
    text = """
    default conv(bias = false)
    let unit(width, kernel) = conv(width, kernel) -> bn(eps = 0.001) -> relu
    x: identity
    one: x -> unit(192, 1)
    seven: x -> unit(4, 1) -> unit(4, 1x7) -> unit(192, 7x1)
    double: x -> unit(4, 1) -> unit(4, 7x1) -> unit(4, 1x7) -> unit(4, 7x1) -> unit(192, 1x7)
    LAST: x -> avg_pool(3, stride = 1, padding = 1) -> unit(192, 1)
    concat(one, seven, double, LAST)"""
    state = by_name(source.state_dict())
    assert_refused(built(text.replace("LAST", "last"), "8x9x9"), state, "branch1x1.*branch_pool")
    for label, checkpoint, options in [
        ("pool", state, {}),
        ("last", state, {"keys": {"one": "branch1x1"}}),
        ("last", source, {"example": x}),
    ]:
        model = built(text.replace("LAST", label), "8x9x9")
        import_weights(model, checkpoint, **options)
        assert error(model(x), source(x)) < 1e-5


class Detector(nn.Module):
    """Laid out as YOLOv8 is: a block's last layer before its middle, and a list for each output."""

    def __init__(self):
        super().__init__()
        block = nn.ModuleDict({"cv1": nn.Conv2d(4, 4, 1), "cv2": nn.Conv2d(8, 4, 1)})
        block["m"] = nn.ModuleList([nn.Conv2d(4, 4, 3, padding=1) for _ in range(2)])
        lists = {"cv2": 6, "cv3": 2}
        head = {n: nn.ModuleList(nn.Conv2d(4, w, 1) for _ in range(2)) for n, w in lists.items()}
        self.model = nn.ModuleList([block, nn.ModuleDict(head)])

    def forward(self, x):
        block, head = self.model
        x = block.cv1(x)
        x = block.cv2(torch.cat([x, block.m[1](block.m[0](x))], 1))
        levels = enumerate([x, x.tanh()])
        return torch.cat([f[i](y) for i, y in levels for f in (head.cv2, head.cv3)], 1)


DETECTOR = """
neck: conv(4, 1) -> concat(identity, conv(4, 3) -> conv(4, 3)) -> conv(4, 1)
fine: concat(conv(6, 1), conv(2, 1))
coarse: neck -> tanh -> concat(conv(6, 1), conv(2, 1))
concat(fine, coarse)"""


@forms
def test_layers_registered_out_of_turn(form):
    source, model, x = Detector(), built(DETECTOR, "4x8x8"), images(4, 8, 8)
    import_weights(model, form(source.state_dict()))
    assert error(model(x), source(x)) < 1e-5


def test_hrnets_lists_run_in_step():
    source = timm.create_model("hrnet_w18_small").eval()
    ran = nn.ModuleList()
    for module in source.modules():
        if list(module.parameters(recurse=False)):
            module.register_forward_hook(lambda module, *_: ran.append(module) and None)
    source(images(3, 32, 32))
    loaded = import_weights(ran, state := source.state_dict()).loaded
    assert all(x.data_ptr() == state[loaded[k]].data_ptr() for k, x in ran.state_dict().items())


class TestKeys:
    def test_modules_and_tensors_in_part(self):
        state = by_name(linears("p", "q", "r"))
        assert taken(chain("a", "b", "c"), state, keys={"a": "r", "c": "p"}) == ["r", "q", "p"]
        report = import_weights(
            chain("a", "b", "c"), state, keys={"a.weight": "q.weight", "b": "r"}
        )
        assert report.loaded["a.bias"] == "q.bias" and report.loaded["c.bias"] == "p.bias"

    def test_inside_a_module_layers_are_matched_as_usual(self, state):
        model = small()
        import_weights(model, state, keys={"layer1.0": "layer1.7", "layer1.7": "layer1.0"})
        assert torch.equal(model.layer1[0].bn2.bias, state["layer1.7.bn2.bias"])
        assert torch.equal(model.layer1[1].bn2.bias, state["layer1.1.bn2.bias"])

    def test_every_tensor_under_any_name(self, reference, state):
        names = {key: f"t{number}" for number, key in enumerate(sorted(state))}
        keys = {k: names[v] for k, v in import_weights(small(), state).loaded.items()}
        saved = {names[key]: state[key] for key in sorted(state)} | {"other": torch.ones(3)}
        report = import_weights(model := small(), saved, keys=keys)
        assert report.loaded == keys and report.unused == ("other",)
        assert error(model(X), reference(X)) < 1e-5

    @pytest.mark.parametrize(
        ("keys", "message"),
        [
            ({"head": "fcc"}, "checkpoint has no weights under `fcc`(?s:.*)did you mean `fc`"),
            ({"fc": "head"}, "from the model's names to the checkpoint's"),
            ({"stem.conv1.weight": "conv1"}, "no tensor `conv1`"),
            ({"stem.conv1.weight": "fc.weight"}, "does not fit"),
            ({"layer1.0": "layer1.1", "layer1.1": "layer1.1"}, "to two modules"),
            ([("head", "fc")], "must be a dictionary"),
        ],
    )
    def test_faults(self, keys, message, state):
        assert_refused(small(), state, message, keys=keys)


@forms
class TestInserted:
    TEXT = SMALL.replace("  stage layer2", "  extra: basic(8)\n  stage layer2")

    def test_an_earlier_run_loads_around_it(self, form):
        old, model = small().state_dict(), archdsl.parse(self.TEXT).to_torch()
        assert_refused(model, form(old), r"nothing for the model's `extra(?s:.*)fresh=\['extra'\]")
        report = import_weights(model, form(old), fresh="extra")
        assert report.loaded == {key: key for key in old}
        assert {key.split(".")[0] for key in report.fresh} == {"extra"}

    def test_so_does_another_implementation(self, form, state):
        model = archdsl.parse(self.TEXT, classes=2).to_torch()
        report = import_weights(model, form(state), fresh="extra", new_head=True)
        assert report.loaded["layer1.10.conv1.weight"] == "layer1.10.conv1.weight"
        assert set(report.unused) == {"fc.weight", "fc.bias"}

    def test_it_shifts_the_numbers_after_it(self, form):
        old = form(built("linear(4) -> linear(4) -> linear(4)").state_dict())
        model = built("linear(4) -> linear(4) -> linear(4) -> linear(4)")
        assert taken(model, old, fresh="linear2") == ["linear1", "linear2", "linear3"]
        assert torch.equal(model.linear3.weight, old["linear2.weight"])


EXTRAS = {
    "a loss": lambda state: {
        "criterion.weight": torch.ones(5),
        "loss_fn.pos_weight": torch.ones(5),
    },
    "a profiler": lambda state: {
        f"{key.rpartition('.')[0]}.total_{what}": torch.zeros(1, dtype=torch.double)
        for key in state
        for what in ("ops", "params")
    },
    "class weights": lambda state: {"class_weights": torch.ones(5)},
    "indices": lambda state: {"model.position_ids": torch.arange(4)},
    "an average": lambda state: (
        {f"model_ema.module.{key[6:]}": value + 1 for key, value in state.items()}
        | {"model_ema.n_averaged": torch.tensor(3)}
    ),
}


@forms
@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("extra", EXTRAS)
def test_extra_tensors_are_listed(extra, own, form, reference, state):
    if own:
        import_weights(source := small(), state)
        state = source.state_dict()
    state = prefixed("model.")(state)
    extras = EXTRAS[extra](state)
    report = import_weights(model := small(), form(extras | state))
    assert error(model(X), reference(X)) < 1e-5
    assert set(report.unused) == {key for key in extras if "tracked" not in key}


def test_an_unknown_tensor_is_passed_over_only_on_request(state):
    state["queue"] = torch.ones(3, 3)
    assert_refused(small(), state, "ignore='queue'")
    assert import_weights(small(), state, ignore="queue").unused == ("queue",)


@forms
class TestSeveralNetworks:
    def test_two_of_one_shape_need_a_prefix(self, form, reference, state):
        other = {key: value + 1 for key, value in state.items()}
        saved = form(prefixed("module.encoder_k.")(other) | prefixed("module.encoder_q.")(state))
        for model, options in [
            (small(), {}),
            (small(classes=2), {}),
            (small(), {"backbone": True}),
        ]:
            assert_refused(model, saved, "`encoder_k` and `encoder_q`(?s:.*)prefix=", **options)
        for prefix in ("encoder_q", "module.encoder_q."):
            report = import_weights(model := small(), saved, prefix=prefix)
            assert error(model(X), reference(X)) < 1e-5
            assert all("encoder_k" in key for key in report.unused) and report.unused
        assert_refused(small(), saved, "did you mean `encoder_", prefix="encoder")

    def test_beside_another_kind(self, form, state):
        critic = linears("critic.0", "critic.2")
        assert_refused(small(), form(prefixed("actor.")(state) | critic), "prefix='actor'")
        own = prefixed("actor.")(small().state_dict())
        assert set(import_weights(small(), form(own | critic)).unused) == set(critic)
        saved = {"critic": critic, "actor": form(state)}
        assert import_weights(small(), saved).beside == ("critic",)
