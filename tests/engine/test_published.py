"""torchvision's and timm's own modules on the engine, and the memory that ours save."""

import copy

import pytest
import timm
import torch
import torchvision

import archdsl

MODELS = {
    "resnet": lambda: torchvision.models.ResNet(
        torchvision.models.resnet.Bottleneck, [1, 2, 1, 1], 5, width_per_group=8
    ),
    "densenet": lambda: torchvision.models.DenseNet(4, (3, 2), 8, drop_rate=0.2, num_classes=5),
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(width_mult=0.25, num_classes=5),
    "shufflenet": lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5),
    "efficientnet": lambda: timm.create_model("test_efficientnet", drop_path_rate=0.3),
    "byobnet": lambda: timm.create_model("test_byobnet"),
    "convnext": lambda: timm.create_model("test_convnext"),
}


@pytest.mark.parametrize("name", MODELS)
def test_training_and_inference_are_the_models_own(name):
    torch.manual_seed(0)
    plain, x = MODELS[name]().double(), torch.randn(3, 3, 45, 64, dtype=torch.float64)
    fast, results = archdsl.speed_up(copy.deepcopy(plain)), []
    for model in fast, plain:
        torch.manual_seed(1)
        (y := model(x)).sin().sum().backward()
        results.append((y, [weight.grad for weight in model.parameters()], model.state_dict()))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7)
    assert "runs as plain PyTorch, because it has nothing" in (said := archdsl.explain(fast)) or (
        "runs on the engine" in said.splitlines()[0]
    )
    torch.testing.assert_close(archdsl.optimize(fast)(x), plain.eval()(x))


def saved_bytes(model, x):
    """What backward keeps, besides the weights."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    for weight in model.parameters():
        storages.pop(weight.data_ptr(), None)
    return sum(storage.nbytes() for storage in storages.values())


@pytest.mark.parametrize(
    ("name", "arguments", "share"),
    [("densenet_bc100_k12", {}, 0.25), ("pyramidnet_a48", {"depth": 56}, 0.55)],
)
def test_the_first_call_already_saves_memory(name, arguments, share):
    net, x = archdsl.load(name, **arguments), torch.randn(4, 3, 16, 16)
    assert saved_bytes(net.to_torch(), x) < share * saved_bytes(net.to_torch(plain=True), x)
