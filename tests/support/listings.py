"""Lifts a module, and runs the Listing step by step to compare it with the module."""

import copy
import importlib
import pkgutil

import torch
from torch import nn

from archdsl.backends.pytorch import library
from archdsl.capture import leaves, trace
from archdsl.importer.lift import lift
from archdsl.ir.code import Call, Constant, Operand, Text

NAMES = {}
for _found in pkgutil.iter_modules(library.__path__):
    NAMES |= vars(importlib.import_module(f"{library.__name__}.{_found.name}"))


def spelled(code):
    if isinstance(code, Constant):
        return f"{code.name}={code.value!r}" if code.keyword else repr(code.value)
    if isinstance(code, Operand):
        return f"x[{code.position}]"
    if isinstance(code, Text):
        return code.template.format(*map(spelled, code.parts))
    assert isinstance(code, Call)
    unset = [
        a for a in code.arguments if isinstance(a, Constant) and a.keyword and a.value == a.default
    ]
    inner = ", ".join(spelled(a) for a in code.arguments if not any(a is b for b in unset))
    return f"[{inner}]" if code.function == "[" else f"{code.function}({inner})"


class Runner(nn.Module):
    def __init__(self, listing, source):
        super().__init__()
        self.listing, self.layers, built = listing, nn.ModuleDict(), {}
        state = dict(source.named_parameters()) | dict(source.named_buffers())
        for place, step in enumerate(listing.steps):
            code = step.op.module(*[t.shape for t in step.inputs])
            key = tuple((w.key, w.part) for w in step.weights.values()) or place
            if code and key not in built:
                built[key] = eval(spelled(code), dict(NAMES))
                built[key].load_state_dict(
                    {n: w.convert(state[w.key]) for n, w in step.weights.items()}
                )
            if code:
                self.layers[str(place)] = built[key]

    def forward(self, *inputs):
        known = dict(zip(self.listing.inputs.values(), inputs, strict=True))
        for place, step in enumerate(self.listing.steps):
            x = [known[t] for t in step.inputs]
            if str(place) in self.layers:
                y = self.layers[str(place)](*x)
            else:
                y = eval(
                    spelled(step.op.function(*[t.shape for t in step.inputs])), NAMES, {"x": x}
                )
            known[step.outputs[0]] = y
        return [known[t] for t in self.listing.outputs.values()]


def traced(model, inputs, training):
    found = trace(model.train(training), [x.clone() for x in inputs])
    found.result = {f"y{i}": y for i, y in enumerate(found.outputs)}
    return found


def drawn(shapes, batch):
    """A number stands for that many ids."""
    return [
        torch.randint(20, (batch, s)) if type(s) is int else torch.randn(batch, *s) for s in shapes
    ]


def lifted(model, *shapes, other=None, **options):
    """`other` has the shapes of another input that the model takes."""
    inputs = drawn(shapes, 2)
    passes = traced(model, inputs, False), traced(model, inputs, True)
    return lift(*passes, traced(model, drawn(other or shapes, 3), True), **options)


def shake(model):
    """No weight or statistic keeps a value that would hide a mistake."""
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(
                0.1 * torch.randn_like(weight) / weight[0].numel() ** 0.5 if weight.dim() else 0.1
            )
        for name, buffer in model.named_buffers():
            if "running_" in name:
                buffer.add_(0.1 * torch.rand_like(buffer))
    return model


def difference(listing, model, shapes, training=False):
    """The largest error, as a share of the largest output."""
    inputs, results = drawn(shapes, 3), []
    for each in Runner(listing, model), copy.deepcopy(model):
        torch.manual_seed(1)
        with torch.no_grad():
            results.append(
                list(leaves(each.train(training)(*[x.clone() for x in inputs]), torch.Tensor))
            )
    pairs = list(zip(*results, strict=False))
    assert pairs and all(a.shape == b.shape for a, b in pairs)
    return max(float((a - b).abs().max() / b.abs().max()) for a, b in pairs)


def parameter_count(listing):
    owners = {tuple((w.key, w.part) for w in s.weights.values()) or s: s for s in listing.steps}
    return sum(s.op.params(*[t.shape for t in s.inputs]) for s in owners.values())


def names(listing):
    return " ".join(step.op.name for step in listing.steps)
