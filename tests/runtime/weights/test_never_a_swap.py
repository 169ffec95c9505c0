"""Whatever is done to a state dict's names and order, it loads exactly or is refused.

The networks are full of layers of one shape. Each renaming is one that leaves no false evidence:
no file can be read rightly whose layers were given each other's names.
"""

import random
import re
import string
from collections import Counter

import pytest
import torch

import archdsl
from archdsl import ArchError, import_weights

LABELS = ["mu", "logvar", "gate", "value", "left", "right", "edges", "masks", "boxes", "neck"]
UNITS = [
    "conv(4, 3)",
    "conv(4, 3, bias = false)",
    "conv(4, 3, bias = false) -> bn -> relu",
    "conv(4, 3) -> relu -> conv(4, 3) -> relu",
    "bn -> relu -> conv(4, 1)",
    "basic(4)",
    "bottleneck(1)",
    "squeeze_excite(1)",
    "residual(shortcut = conv(4, 1)) { conv(4, 1) -> relu }",
    "concat(conv(2, 1), conv(2, 1))",
    "conv(6, 1) -> relu -> conv(4, 1)",
    "over_positions { attention(2) }",
    "over_positions { residual { layer_norm -> attention(2) } -> residual { linear(4) } }",
]
SHIPPED = {
    "unet": {"width": 2},
    "resnet20": {"shortcut": "B"},
    "lenet5": {},
    "densenet121": {"growth": 2, "blocks": [2, 11, 2, 2]},
    "pyramidnet_a48": {"depth": 20},
    "mobilenet_v2": {},
    "vit_b_16": {"width": 4, "heads": 2, "depth": 3, "ratio": 1, "classes": 4, "input": "3x32x32"},
    "gpt2": {"width": 4, "heads": 2, "depth": 3, "words": 4, "context": 4},
    "ddpm_unet": {"widths": [4, 4], "n": 1, "groups": 2},
}


def network(rng):
    lines = ["stem: conv(4, 3)"] * rng.randint(0, 1)
    names = rng.sample(LABELS, len(LABELS))
    for series in rng.sample(["down", "up", "block", "level"], rng.randint(1, 3)):
        unit, count = rng.choice(UNITS), rng.randint(2, 3)
        match rng.choice(["series", "stage", "labels", "bare"]):
            case "series":
                numbers = range(1, count + 1)[:: -1 if series == "up" else 1]
                lines += [f"{series}{n}: {unit}" for n in numbers]
            case "stage":
                lines += [f"stage {names.pop()}: {rng.choice([2, 3, 11])} x {unit}"]
            case "labels":
                lines += [f"{names.pop()}: {unit}" for _ in range(count)]
            case "bare":
                lines += [unit] * count
    return archdsl.parse("network N {\ninput 4x8x8\n" + "\n".join(lines) + "\n}")


def word(rng):
    return "".join(rng.choices(string.ascii_lowercase, k=6))


def renaming(rng, style):
    """A new name for each module. The indices of lists stay, as they do in any real model."""
    chosen, series = {}, {}

    def rename(name):
        stem, number = re.fullmatch(r"(.*?)(\d*)", name).groups()
        if not stem or style == "same":
            return name
        if style == "opaque":
            return word(rng)
        if stem not in series:
            keep = style == "some" and rng.random() < 0.5
            new = {"some": word(rng), "decorated": f"{stem}_{word(rng)}"}.get(style, word(rng))
            series[stem] = (stem, False) if keep else (new, rng.random() < 0.5)
        new, backwards = series[stem]
        if number and backwards and style == "renumbered":
            return f"{new}{20 - int(number)}"
        return new + number

    def new_key(key):
        *path, role = key.split(".")
        for depth, name in enumerate(path):
            if (*path[:depth], name) not in chosen:
                chosen[(*path[:depth], name)] = rename(name)
        return ".".join([*(chosen[tuple(path[: n + 1])] for n in range(len(path))), role])

    return new_key


def padded(key):
    return re.sub(r"\d+", lambda number: number[0].zfill(4), key)


def by_layer(keys, rng):
    rank = {key.rpartition(".")[0]: rng.random() for key in keys}
    return sorted(keys, key=lambda key: rank[key.rpartition(".")[0]])


ORDERS = {
    "running": lambda keys, rng: keys,
    "sorted": lambda keys, rng: sorted(keys),
    "sorted naturally": lambda keys, rng: sorted(keys, key=padded),
    "reversed": lambda keys, rng: keys[::-1],
    "shuffled": lambda keys, rng: rng.sample(keys, len(keys)),
    "layers shuffled": by_layer,
}
STYLES = ["same", "some", "decorated", "renumbered", "opaque"]


def leaves_a_trace(order, keys):
    """A rearranged file under new names may look just like one in running order."""
    if order in ("running", "sorted", "sorted naturally"):
        return True
    layers = [key.rpartition(".")[0] for key in keys]
    biases = [i for i, key in enumerate(keys) if key.endswith(".bias")]
    return any(keys[i - 1 : i] != [f"{layers[i]}.weight"] for i in biases)


def outcomes(net, rng):
    model = net.to_torch()
    state = {
        key: torch.full_like(value, number)
        for number, (key, value) in enumerate(model.state_dict().items(), 1)
    }
    for style in STYLES:
        new_key = renaming(rng, style)
        prefix = rng.choice(["", "model.", "module.", "module.net.body."])
        renamed = {prefix + new_key(key): value for key, value in state.items()}
        for order, arrange in ORDERS.items():
            keys = arrange(list(renamed), rng)
            if style != "same" and not leaves_a_trace(order, keys):
                continue
            for value in model.state_dict().values():
                value.zero_()
            try:
                report = import_weights(model, {key: renamed[key] for key in keys})
            except ArchError as error:
                assert style != "same", (order, str(error))
                assert not any(value.any() for value in model.state_dict().values())
                yield style, order, False
            else:
                for key, value in model.state_dict().items():
                    assert torch.equal(value, state[key]), (style, order, key, report.loaded[key])
                yield style, order, True


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 3000), marks=pytest.mark.slow)], ids=str
)
def test_random_networks(seeds):
    tally = Counter()
    for seed in seeds:
        rng = random.Random(seed)
        try:
            tally.update(outcomes(network(rng), rng))
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from None
    # Refusing everything would be safe too.
    for style in STYLES:
        assert tally[style, "running", True] > 0.8 * len(seeds)
    assert tally["decorated", "sorted", True] > 0.5 * len(seeds)


@pytest.mark.parametrize("name", SHIPPED)
def test_shipped_networks(name):
    results = set(outcomes(archdsl.load(name, **SHIPPED[name]), random.Random(0)))
    assert all((style, "running", True) in results for style in STYLES)
