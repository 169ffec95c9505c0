"""A trace lists what `forward` really did, and leaves the module as it was."""

import copy

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn

from archdsl.capture import Observer, Value, leaves, substituted, trace


class Lambda(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def replayed(found, *inputs):
    known = dict(zip(found.inputs, inputs, strict=True))

    def tensor(value):
        return known.get(value, value.tensor)

    for call in found.calls:
        args, kwargs = substituted((call.args, call.kwargs), Value, tensor)
        result = call.function(*args, **kwargs)
        outputs = args[:1] if result is None else leaves(result, torch.Tensor)
        known.update(zip(call.outputs, outputs, strict=True))
    return substituted(found.result, Value, tensor)


@pytest.mark.parametrize("name", ["resnet18", "shufflenet_v2_x0_5", "squeezenet1_1"])
def test_the_calls_compute_the_model_on_another_input(name):
    model = torchvision.models.get_model(name).eval()
    x, other = torch.randn(2, 2, 3, 33, 33)
    assert torch.equal(replayed(trace(model, (x,)), other), model(other))


def test_the_layers_are_those_that_fx_finds():
    model = torchvision.models.resnet18().eval()
    layers = [n.target for n in torch.fx.symbolic_trace(model).graph.nodes if n.op == "call_module"]
    calls = trace(model, (torch.randn(1, 3, 32, 32),)).calls
    assert [c.scope.path for c in calls if not list(c.scope.module.children())] == layers
    assert [value.name for value in calls[0].inputs] == ["", "conv1.weight"]


def test_each_call_of_a_module_has_a_scope_of_its_own():
    model = Lambda(lambda m, x: m.act(m.act(x) + 1), act=nn.Tanh())
    first, add, second = (call.scope for call in trace(model, (torch.ones(2),)).calls)
    assert first is not second
    assert (first.path, second.path, first.parent, add.path) == ("act", "act", add, "")


def test_it_takes_the_branch_that_a_real_tensor_takes():
    model = Lambda(lambda _, x: x.sin() if isinstance(x, torch.Tensor) and x.dim() == 1 else x)
    assert [call.name for call in trace(model, (torch.ones(2),)).calls] == ["sin"]


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_statistics_inputs_and_random_numbers_are_left_alone(mode):
    model = nn.Sequential(
        nn.ReLU(inplace=True),
        nn.BatchNorm2d(3),
        nn.InstanceNorm2d(3, track_running_stats=True),
        nn.Dropout(),
    )
    x = torch.randn(2, 3, 4, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    with mode():
        trace(model, (x,))
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )


def test_a_write_marks_every_earlier_view_of_the_same_memory():
    def write(_, x):
        y = x * 2
        row = y[0]
        F.relu(y, inplace=True)
        return {"y": y, "row": row}

    found = trace(Lambda(write), (torch.ones(2, 2),))
    (made,), (row,), (written,) = (call.outputs for call in found.calls)
    assert found.result == {"y": written, "row": row}
    assert (made.overwritten, row.overwritten, written.overwritten) == (True, True, False)
    assert row.root is written.root is made


def test_a_model_on_the_meta_device_needs_no_memory():
    with torch.device("meta"):
        found = trace(torchvision.models.vgg16(), (torch.empty(64, 3, 224, 224),))
    assert found.result.shape == (64, 1000)


def test_an_observer_sees_each_result():
    class Keep(Observer):
        def after(self, call, outputs):
            kept[call.name] = outputs[0].clone()

    kept, x = {}, torch.randn(3)
    trace(Lambda(lambda _, x: x.exp().neg()), (x,), observer=Keep())
    torch.testing.assert_close(kept, {"exp": x.exp(), "neg": -x.exp()})
