"""Shipped networks on a GPU: the default module and the optimised copy against the plain form."""

import pytest
import torch
from support.gpu_pair import Pair, loss_of, outputs_of
from torch import nn

import archdsl

pytestmark = pytest.mark.cuda

IMAGES = {
    "resnet20": (4, 3, 32, 32),
    "resnet50": (4, 3, 64, 64),
    "densenet121": (4, 3, 64, 64),
    "densenet_bc100_k12": (4, 3, 16, 16),
    "pyramidnet_a48": (4, 3, 16, 16),
    "mobilenet_v2": (4, 3, 64, 64),
    "efficientnet_b0": (4, 3, 64, 64),
    "convnext_tiny": (2, 3, 32, 32),
    "unet": (2, 3, 32, 32),
    "lenet5": (4, *archdsl.load("lenet5").input_shape),
    "capsnet_decoder": (4, 1, 28, 28),
}


def distance(ours, theirs):
    ours, theirs = (torch.cat([t.double().flatten() for t in ts]) for ts in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


@pytest.mark.parametrize("name", IMAGES)
def test_training_in_float64(replays, name):
    Pair("cuda", name).warm(shape=IMAGES[name], rtol=1e-5, atol=1e-5)
    assert replays() == 4


def test_a_second_input_is_read_on_every_call(replays):
    def step(model, x):
        result = model(x, label=torch.randint(10, (len(x),), device="cuda"))
        loss_of(result).backward()
        return result

    Pair("cuda", "capsnet_decoder").warm(step, shape=IMAGES["capsnet_decoder"])
    assert replays() == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["resnet20", "densenet_bc100_k12", "pyramidnet_a48"])
def test_rounding_is_no_worse_than_in_the_plain_module(replays, name, dtype):
    net, x = archdsl.load(name), torch.randn(16, 3, 32, 32, device="cuda")
    state = net.to_torch(plain=True).state_dict()

    def results(model, x, calls=1):
        for _ in range(calls):
            model.load_state_dict(state)
            model.zero_grad()
            with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
                y = model(x)
            y.float().square().sum().backward()
        statistics = [t for t in model.buffers() if t.is_floating_point()]
        return [y.detach()], [p.grad for p in model.parameters()], statistics

    exact = results(net.to_torch(plain=True).cuda().double(), x.double())
    plain = results(net.to_torch(plain=True).cuda(), x)
    ours = results(net.to_torch().cuda(), x, calls=5)
    assert replays() == 4
    assert ours[0][0].dtype == dtype
    for got, usual, wanted in zip(ours, plain, exact, strict=True):
        assert distance(got, wanted) < 3 * distance(usual, wanted) + 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", IMAGES)
def test_the_optimised_copy(replays, name, dtype):
    model = Pair("cuda", name, torch.float32).plain
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    inputs = torch.randn(6, *IMAGES[name], device="cuda")
    with torch.no_grad():
        model(inputs.flatten(0, 1))
        fast = archdsl.optimize(model.eval())
        with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
            ours, plain = ([outputs_of(run(x))[0] for x in inputs] for run in (fast, model))
        exact = [outputs_of(model.double()(x.double()))[0] for x in inputs]
    assert replays() == 3
    assert distance(ours, exact) < 3 * distance(plain, exact) + 2e-3
