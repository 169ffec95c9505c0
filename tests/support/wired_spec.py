"""Seeded random specs with streams and shared weights, and a plain reading of their graphs."""

import random
import re

import torch
import torch.nn.functional as F

from archdsl.ir.flat import flatten

PRELUDE = """
block layer(width) { conv(width, 3) -> tanh }
block with(head, width) { conv(width, 1) -> head }
block twin(width) {
  shared own = conv(width, 1) -> tanh
  own -> with(own, width)
}
block split(width, n) { [conv(width, k + 1, padding = same) for k in range(n)] }
block fuse(i, width) {
  paths: [input[j] -> (identity if j == i else conv(width, 1)) for j in range(len(input))]
  add -> tanh
}
block exchange(width) {
  own: each(layer(width))
  fused: [fuse(i, width) for i in range(len(input))]
}
block swap(width) { [input[-1] -> layer(width)] + [input[j] for j in range(len(input) - 1)] }
block tied(width) {
  shared all = conv(width, 1)
  each(all) -> each { with(all, width) }
}
"""


def _step(rng):
    return rng.choice(
        [
            *("conv(w, 1)", "conv(w, 3) -> tanh", "layer(w)", "twin(w)", "identity", "tanh"),
            *("one", "one -> tanh -> both", "with(both, w)", "add(identity, one -> conv(w, 1))"),
        ]
    )


def _list(rng, sources):
    starts = [rng.choice(["", *[f"{name} -> " for name in sources]]) for _ in range(3)]
    return f"[{', '.join(start + _step(rng) for start in starts[: rng.randint(1, 3)])}]"


def wired_spec(seed):
    """Every tensor has `w` channels, so whatever it joins fits."""
    rng, labels, on_streams = random.Random(seed), [], False
    lines = [
        "input 2x5x5",
        "shared one = conv(w, 3)",
        "shared both = one -> conv(w, 1)",
        "layer(w)",
    ]
    tensors = []
    for i in range(rng.randint(2, 7)):
        name, n = f"s{i}", rng.randint(1, 3)
        label = rng.choice(["", f"{name}: ", f"{name}: "])
        if on_streams:
            unit = rng.choice(["exchange(w)", "swap(w)", "tied(w)", f"each {{ {_step(rng)} }}"])
            line, on_streams = rng.choice(
                [
                    (label + unit, True),
                    (label + unit + " -> each(one)", True),
                    (f"stage {name}: {n} x {unit}", True),
                    (label + "[identity, add -> both]", True),
                    (label + "add", False),
                    (label + "concat -> conv(w, 1)", False),
                    (label + "fuse(0, w)", False),
                ]
            )
        else:
            line, on_streams = rng.choice(
                [
                    (label + _step(rng), False),
                    (f"stage {name}: {n} x {_step(rng)}", False),
                    (f"for k in range({n}) {{ loop{i}: {_step(rng)} }}\n{label}loop{i}", True),
                    (label + _list(rng, tensors), True),
                    (label + _list(rng, tensors) + " -> add", False),
                    (label + f"split(w, {n})", True),
                ]
            )
        lines.append(line)
        if f"{name}:" in line:
            labels.append(name)
            tensors.append(f"{name}[{rng.choice([0, -1])}]" if on_streams else name)
    if labels and rng.random() < 0.5:
        lines.append("output " + rng.choice([rng.choice(labels), ", ".join(tensors[-2:])]))
    return PRELUDE + "network Wired(w = 3) {\n" + "\n".join(lines) + "\n}\n"


def read_graph(graph, state, x):
    """The outputs, from the graph's layers one by one and the weights under their names."""
    state = {re.sub(r"\.unit(?=\d)", ".", key): value for key, value in state.items()}
    layers, outputs = flatten(graph)
    tensors = {"input": x}
    for layer in layers:
        inputs = [tensors[name] for name in layer.inputs]
        if layer.op.name == "conv":
            name = layer.weights.name if layer.weights else layer.name
            weights = state[f"{name}.weight"], state[f"{name}.bias"]
            tensors[layer.name] = F.conv2d(*inputs, *weights, padding="same")
        else:
            rules = {
                "add": sum,
                "concat": lambda xs: torch.cat(xs, 1),
                "tanh": lambda xs: xs[0].tanh(),
            }
            tensors[layer.name] = rules[layer.op.name](inputs)
    return [tensors[name] for name in outputs]
