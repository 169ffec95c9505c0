"""From a module and an example: matched by graph, then run and compared."""

import copy
import random

import pytest
import timm
import torch
from pytorchcv.models.resnet import get_resnet
from support.references import error, images, randomise
from support.weights import SMALL, X, assert_refused, built, small
from torch import nn
from torchvision import models

import archdsl
from archdsl import import_weights

V = images(4)


def test_the_report_says_whether_outputs_were_compared(reference):
    model = small()
    assert "outputs not compared" in str(report := import_weights(model, reference))
    assert not report.compared
    live = import_weights(model := small(), reference, example=X)
    assert live.compared and live.difference < 1e-5 and "outputs compared" in str(live)
    assert live.loaded == report.loaded
    assert error(model(X), reference(X)) < 1e-5


@pytest.mark.parametrize("example", [X, torch.zeros(1, 3, 40, 40)], ids=["noise", "zeros"])
def test_strides_elsewhere_are_found(example):
    source, arguments = get_resnet(14, bottleneck=True), {"blocks": [1, 1, 1, 1]}
    source.features.final_pool = nn.AdaptiveAvgPool2d(1)
    model = archdsl.load("resnet50", **arguments).to_torch()
    message = r"first layer that differs is `layer2.0.conv1`(?s:.*)stride=\(2, 2\)"
    assert_refused(model, source, message, example=example)
    model = archdsl.load("resnet50_v1", **arguments).to_torch()
    assert import_weights(model, source, example=example).difference < 1e-5


def test_a_difference_behind_a_scale_of_zero_is_found():
    source = timm.models.ResNet(timm.models.Bottleneck, [1, 1, 1, 1])
    model = archdsl.load("resnet50_v1", blocks=[1, 1, 1, 1]).to_torch()
    import_weights(model, source)
    assert error(model.eval()(X), source.eval()(X)) < 1e-6
    assert_refused(model, source, "differs is `layer2.0.conv1`", example=X)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("conv(4, 3) -> bn -> gelu -> conv(4, 3)", r"`conv2`(?s:.*)between `bn1` and it"),
        ("conv(4, 3) -> bn(eps = 0.01) -> relu -> conv(4, 3)", r"`bn1`(?s:.*)eps=0.01.*eps=1e-05"),
        ("conv(4, 3, dilation = 2) -> bn -> relu -> conv(4, 3)", r"`conv1`(?s:.*)dilation"),
        ("conv(4, 3) -> bn -> relu -> conv(4, 3) -> sigmoid", "agrees.*but the output is"),
        ("conv(4, 3) -> bn -> relu -> conv(4, 3) -> max_pool(2)", "has no counterpart"),
        ("conv(4, 3) -> bn -> relu -> residual { conv(4, 3) }", "agrees.*but the output is"),
    ],
)
def test_the_first_difference_is_named(body, message):
    layers = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
    source = nn.Sequential(*layers, nn.Conv2d(4, 4, 3, padding=1))
    assert_refused(built(body, "3x40x40"), source, message, example=X)


def test_a_layer_that_the_source_does_not_run_is_a_difference():
    class Skips(nn.Sequential):
        def forward(self, x):
            return self[2](self[0](x))

    source = Skips(*(nn.Linear(4, 4) for _ in range(3)))
    model = built("linear(4) -> linear(4) -> linear(4)")
    assert_refused(model, source, "nothing for the model's `linear3", example=V)


BRANCHES = [
    "conv(4, 1)",
    "conv(4, 1) -> tanh",
    "conv(4, 3)",
    "conv(4, 3, dilation = 2)",
    "conv(4, 1) -> relu -> conv(4, 1)",
    "conv(4, 1) -> sigmoid -> conv(4, 1)",
    "max_pool(3, stride = 1, padding = 1) -> conv(4, 1)",
    "basic(4)",
]


@pytest.mark.parametrize("seed", range(25))
def test_parallel_branches_of_one_shape_in_any_order(seed):
    rng = random.Random(seed)
    levels = [
        (rng.choice(["concat", "add", "mul"]), rng.choices(BRANCHES, k=rng.randint(2, 4)))
        for _ in range(3)
    ]

    def written(letter):
        lines = [f"{letter}0: conv(4, 1)"]
        for n, (join, branches) in enumerate(levels):
            branches = branches[:2] if join == "mul" else branches
            names = [f"{letter}{n}_{i}" for i in rng.sample(range(9), len(branches))]
            defined = [f"{x}: {letter}{n} -> {b}" for x, b in zip(names, branches, strict=True)]
            names = names if join == "concat" else rng.sample(names, len(names))
            lines += rng.sample(defined, len(defined))
            lines += [f"{letter}{n + 1}: {join}({', '.join(names)}) -> conv(4, 1) -> tanh"]
        return built("\n".join(lines), "4x8x8")

    x = images(4, 8, 8)
    source, model = randomise(written("p"), x), written("q")
    import_weights(model, source, example=x)
    other = torch.rand(3, 4, 8, 8)
    assert error(model(other), source(other)) < 1e-5


def test_names_come_before_the_order_of_outputs():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc_logvar, self.fc_mu = nn.Linear(4, 2), nn.Linear(4, 2)

        def forward(self, x):
            return {"logvar": self.fc_logvar(x), "mu": self.fc_mu(x)}

    model = built("x: identity\nmu: x -> linear(2)\nlogvar: x -> linear(2)\noutput mu, logvar")
    assert import_weights(model, Encoder(), example=V).loaded["mu.weight"] == "fc_mu.weight"
    model = built("x: identity\np: x -> linear(2)\nq: x -> linear(2)\noutput q, p")
    assert import_weights(model, Encoder(), example=V).loaded["p.weight"] == "fc_mu.weight"


@pytest.mark.parametrize("fails", [False, True])
def test_both_modules_are_left_as_they_were(fails, reference):
    source = copy.deepcopy(reference).train()
    model = archdsl.parse(SMALL).to_torch().train()
    source.bn1.eval(), model.layer1.eval()
    source.layer2[0].relu = nn.Tanh() if fails else nn.Sequential(nn.ReLU(), nn.Dropout())
    source.fc.register_forward_hook(lambda *_: torch.rand(1) is None or None)

    def condition():
        modules = [*source.modules(), *model.modules()]
        return (
            [(m.training, dict(m._forward_hooks), dict(m._forward_pre_hooks)) for m in modules],
            [x.tolist() for x in (*source.state_dict().values(), torch.get_rng_state(), X)],
            [(id(x), x.grad, x.requires_grad) for x in model.parameters()],
        )

    before = condition()
    if fails:
        assert_refused(model, source, "first layer that differs is `layer2.0.conv2`", example=X)
    else:
        import_weights(model, source, example=X)
        assert torch.equal(model.stem.bn1.running_mean, source.bn1.running_mean)
        assert model.stem.bn1.num_batches_tracked == source.bn1.num_batches_tracked
    assert condition() == before


def test_with_the_other_options(reference):
    assert_refused(small(classes=3), reference, "new_head=True", example=X)
    report = import_weights(small(classes=3), reference, example=X, new_head=True)
    assert report.compared and report.unused == ("fc.weight", "fc.bias")
    pooled = archdsl.parse(SMALL.replace("global_avg", "relu6 -> tanh -> global_avg")).to_torch()
    assert_refused(pooled, reference, "the input of `head.linear1`", example=X, new_head=True)

    first = archdsl.parse(SMALL).backbone("layer1").to_torch()
    assert_refused(first, reference, "backbone=True", example=X)
    assert import_weights(first, reference, example=X, backbone=True).difference < 1e-5

    for channels in (1, 2, 5):
        model, x = small(input=f"{channels}x40x40"), images(channels, 40, 40)
        assert import_weights(model, reference, example=x, adapt=True).difference < 1e-4
    assert not import_weights(model, reference, example=x, fresh="stem.conv1").compared

    swapped = {"layer1.0": "layer1.1", "layer1.1": "layer1.0"}
    assert_refused(small(), reference, "differs is `layer1.0.conv1`", example=X, keys=swapped)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, torch.jit.script, lambda m: m.double(), lambda m: m.bfloat16()]
)
def test_a_wrapped_or_converted_source(wrap):
    source = wrap(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
    assert import_weights(built("linear(8) -> relu -> linear(2)"), source, example=V).compared
    assert_refused(built("linear(8) -> tanh -> linear(2)"), source, "off", example=V)


def test_auxiliary_classifiers_that_do_not_run():
    x = images(3, 64, 64)
    source = randomise(models.googlenet(init_weights=False), x)
    report = import_weights(archdsl.load("googlenet").to_torch(), source, example=x)
    assert {key.split(".")[0] for key in report.unused} == {"aux1", "aux2"}
    model = archdsl.load("googlenet", aux=True).to_torch()
    assert import_weights(model, source, example=x).difference < 1e-4
    assert torch.equal(model.aux2.linear1.weight, source.aux2.fc1.weight)


def test_what_is_no_example(reference, state):
    assert_refused(small(), state, "`example` is for a module", example=X)
    assert_refused(small(), reference, "must be a tensor", example=(3, 40, 40))
    assert_refused(small(), reference, "model cannot run on the example", example=X[:, :2])
    assert_refused(small(), reference, "not finite", example=X * torch.inf)
