"""Listings made from a spec's own graph, as a perfect trace of its module would give them."""

import random

from torch import nn

from archdsl.capture import Scope
from archdsl.importer.listing import Listing, Step, Stored, Tensor
from archdsl.ir.graph import Block
from archdsl.ir.unfold import open_all, unfold


def listing_of(network):
    graph = network.ir
    view = unfold(graph.root, open_all)
    tensors = [Tensor(shape) for shape in view.shapes]
    root, scopes, classes = Scope("", nn.Module(), None), {}, {}

    def scope_of(node):
        if node is None:
            return root
        if node.name not in scopes:
            target, module = node.target, nn.Sequential()
            if not isinstance(target, Block) or target.kind == "block":
                name = target.name.title().replace("_", "") + "Unit"
                module = classes.setdefault(name, type(name, (nn.Module,), {}))()
            scopes[node.name] = Scope(node.name, module, scope_of(node.within))
        return scopes[node.name]

    steps = []
    for node in view.nodes:
        inputs, outputs = (tuple(tensors[t] for t in end) for end in (node.inputs, node.outputs))
        home = node.weights.name if node.weights else node.name
        names = node.target.weights(*[tensor.shape for tensor in inputs])
        weights = {name: Stored(f"{home}.{name}") for name in names}
        scope = scope_of(node if weights else node.within)
        steps.append(Step(node.target, inputs, outputs, scope, weights))
    return Listing(
        graph.name,
        {name: tensors[t] for name, t in zip(graph.input_names, view.inputs, strict=True)},
        steps,
        {name: tensors[t] for name, t in zip(graph.output_names, view.outputs, strict=True)},
    )


def regrouped(listing, seed):
    """The same steps under a random hierarchy of a few classes, which may hold each other."""
    rng = random.Random(seed)
    classes = [nn.Sequential, *[type(name, (nn.Module,), {}) for name in ("A", "conv", "宽", "if")]]
    stack = [Scope("", nn.Module(), None)]
    for step in listing.steps:
        while len(stack) > 1 and rng.random() < 0.2:
            stack.pop()
        while rng.random() < 0.2:
            name = rng.choice(["0", "1", "stem", "input", "x", "forward", "a b", "width", "A"])
            path = f"{stack[-1].path}.{name}".lstrip(".")
            stack.append(Scope(path, rng.choice(classes)(), stack[-1]))
        step.scope = stack[-1]
    return listing


def varied_spec(seed):
    """Many instances of two blocks, whose flags and numbers change their wiring."""
    rng = random.Random(seed)

    def maybe(text):
        return f"if {rng.choice(['a', 'b', 'not a', 'stride != 1', 'true', 'false'])} {{ {text} }}"

    def flags():
        return ", ".join(f"{name} = {rng.choice(['true', 'false'])}" for name in "ab")

    inner = [
        maybe("conv(ratio * input.channels, 1) -> bn -> act"),
        maybe("early: conv(width, 3)\n mul(early, early -> sigmoid) -> concat(identity, early)"),
        "conv(width, 3, stride = stride)",
        maybe("bn") + rng.choice(["", " else { group_norm(2) }"]),
        maybe("squeeze_excite(4)"),
        maybe("drop_path(drop)"),
    ]
    shortcut = rng.choice(["B", "C", "D", "conv(width, 1, stride = stride)", "B if a else none"])
    calls = [
        f"stage s{i}: {rng.randint(1, 3)} x {rng.choice(['one', 'two'])}({rng.choice([8, 8, 16])}, "
        f"stride = {rng.choice([1, 1, 2])}, ratio = {rng.randint(1, 2)}, {flags()})"
        for i in range(rng.randint(2, 5))
    ]
    body, stages = "\n".join(inner), "\n".join(calls)
    return f"""
block one(width, a, b, ratio, drop, stride = 1) {{
  let act = relu if b else {rng.choice(["relu", "gelu", "identity"])}
  {maybe("bn")}
  residual(shortcut = {shortcut}) {{
    {body}
  }}
  {maybe("act")}
}}
block two(width, a, b, ratio, drop, stride = 1) {{
  stage units: ratio x one(width, b, a, 2, drop, stride = stride)
  {maybe("add(identity, conv(width, 1), units -> tanh)")}
}}
network Varied {{
  input 8x32x32
  schedule drop = ramp(0.2) {{
    {stages}
  }}
}}
"""
