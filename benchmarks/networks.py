"""The networks that the speed benchmark times, each with its hand-written counterpart."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from torch import nn

import archdsl


def _torchvision(name, **options):
    import torchvision

    return torchvision.models.get_model(name, **options)


def _pytorchcv(name):
    from pytorchcv.model_provider import get_model

    return get_model(name)


def _checkpointed_densenet_bc100():
    """torchvision's memory-efficient DenseNet, given the CIFAR stem that it lacks."""
    from torchvision.models import DenseNet

    model = DenseNet(12, (16, 16, 16), 24, num_classes=10, memory_efficient=True)
    stem = ("conv0", nn.Conv2d(3, 24, 3, padding=1, bias=False))
    model.features = nn.Sequential(OrderedDict([stem, *list(model.features.named_children())[4:]]))
    return model


@dataclass(frozen=True)
class Network:
    name: str
    training_batch: int
    stock: Callable[[], nn.Module] | None = None
    """The published implementation. Without one, `plain=True` stands in."""
    memory_efficient: Callable[[], nn.Module] | None = None
    inference_batches: tuple[int, ...] = (1, 16)
    spec: str | None = None
    arguments: dict = field(default_factory=dict)
    size: int | None = None
    """The image side, where it is not the spec's own."""

    def load(self):
        net = archdsl.load(self.spec or self.name, **self.arguments)
        if self.size is None:
            return net
        shape = (net.input_shape[0], self.size, self.size)
        return archdsl.load(self.spec or self.name, **self.arguments, input=shape)


def _from_torchvision(name, training_batch, **fields):
    if name.startswith("densenet"):
        fields["memory_efficient"] = partial(_torchvision, name, memory_efficient=True)
    return Network(name, training_batch, partial(_torchvision, name), **fields)


SUITE = [
    _from_torchvision("resnet50", 16),
    # pytorchcv's has projection shortcuts.
    Network("resnet56", 64, partial(_pytorchcv, "resnet56_cifar10"), arguments={"shortcut": "B"}),
    _from_torchvision("densenet121", 16),
    Network(
        "densenet_bc100_k12",
        64,
        partial(_pytorchcv, "densenet100_k12_bc_cifar10"),
        _checkpointed_densenet_bc100,
    ),
    Network("pyramidnet_a48", 64, partial(_pytorchcv, "pyramidnet110_a48_cifar10")),
    Network("pyramidnet_a270", 16, partial(_pytorchcv, "pyramidnet110_a270_cifar10")),
]

UNTUNED = [
    _from_torchvision("resnet18", 12, inference_batches=(6,), size=160),
    _from_torchvision("densenet169", 6, inference_batches=(3,), size=128),
    _from_torchvision("mobilenet_v2", 8, inference_batches=(8,), size=192),
    Network("capsnet", 16, inference_batches=(8,)),
    Network(
        "own_dense", 24, inference_batches=(8,), spec=str(Path(__file__).parent / "own_dense.arch")
    ),
]

GROUPS = {"suite": SUITE, "untuned": UNTUNED}


def select(names):
    """Yields (group, network). Any other shipped name or path is compared with its plain form."""
    known = {net.name: (group, net) for group, nets in GROUPS.items() for net in nets}
    for name in names:
        if name in GROUPS:
            yield from ((name, net) for net in GROUPS[name])
        else:
            yield known.get(name) or ("other", Network(Path(name).stem, 16, spec=name))
