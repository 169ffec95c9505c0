"""The shipped specs have the counts that were measured on independent implementations."""

import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import archdsl
from archdsl import files
from archdsl.ir.shapes import Ids

HERE = Path(__file__).parent
REFERENCE = {row["name"]: row for row in json.loads((HERE / "reference.json").read_text())}
MORE = {row["name"]: row for row in json.loads((HERE / "reference_more.json").read_text())}
"""Those beyond 2-D classifiers. A name with `@` is a shipped spec on another input."""


def test_the_shipped_specs_are_the_measured_ones_and_a_unet():
    assert len(REFERENCE) == 65
    assert set(files.shipped_names()) == {*REFERENCE, "unet", *(n for n in MORE if "@" not in n)}


@pytest.mark.parametrize("name", MORE)
def test_static_and_built_counts_of_the_other_kinds(name):
    row, (spec, resized, _) = MORE[name], name.partition("@")
    net = archdsl.load(spec, **({"input": tuple(row["input"])} if resized else {}))
    assert (net.params, net.macs) == (row["params"], row["macs"])
    assert net.ir.input_shapes[0] == tuple(row["input"])
    with torch.device("meta"):
        model = net.to_torch(plain=True).eval()
        inputs = [
            torch.empty(1, *shape, dtype=torch.long if isinstance(shape, Ids) else None)
            for shape in net.ir.input_shapes
        ]
        with FlopCounterMode(display=False) as counter:
            model(*inputs)
    assert sum(p.numel() for p in model.parameters()) == row["params"]
    assert counter.get_total_flops() == 2 * row["macs"]


@pytest.mark.parametrize("name", REFERENCE)
def test_static_counts(name):
    net, row = archdsl.load(name), REFERENCE[name]
    assert (net.params, net.macs) == (row["params"], row["macs"])
    assert net.input_shape == tuple(row["input"])
    assert net.ir.output_shapes[0] == (row["classes"],)
    assert archdsl.load(name, classes=7).ir.output_shapes[0] == (7,)


@pytest.mark.parametrize("name", files.shipped_names())
def test_a_spec_has_a_description_and_no_warning(name):
    net = archdsl.load(name)
    assert net.ir.description.endswith(".")
    assert not net.warnings


def hooked_macs(model, x):
    """Each weight is used once for each position of its layer's output."""
    counts = []

    def count(module, inputs, output):
        positions = output.shape[2:].numel() if isinstance(module, nn.Conv2d) else 1
        counts.append(module.weight.numel() * positions)

    for module in model.modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.squeeze().dim() > 1:
            module.register_forward_hook(count)
    model(x)
    return sum(counts)


@pytest.mark.parametrize("name", REFERENCE)
def test_counts_of_the_built_module(name):
    row = REFERENCE[name]
    with torch.device("meta"):
        model = archdsl.load(name).to_torch().eval()
    assert sum(p.numel() for p in model.parameters() if p.requires_grad) == row["params"]
    with torch.no_grad():  # An empty batch gives every shape at no cost.
        macs = hooked_macs(model.to_empty(device="cpu"), torch.empty(0, *row["input"]))
    assert macs == row["macs"]


def test_unet_counts_agree_with_pytorchs_counter():
    net = archdsl.load("unet", input="1x572x572", padding="valid")
    assert net.output_shape == (2, 388, 388)
    with torch.device("meta"):
        model = net.to_torch()
        with FlopCounterMode(display=False) as counter:
            model(torch.empty(1, 1, 572, 572))
    assert counter.get_total_flops() == 2 * net.macs
    assert sum(p.numel() for p in model.parameters()) == net.params


@pytest.mark.parametrize("name", [name for name, row in REFERENCE.items() if "widths" in row])
def test_pyramid_widths(name):
    stages = [node.target for node in archdsl.load(name).ir.root.nodes if "stage" in node.name]
    widths = [unit.target.arguments["width"] for stage in stages for unit in stage.nodes]
    assert widths == REFERENCE[name]["widths"]


@pytest.mark.parametrize("path", sorted((HERE / "examples").glob("*.arch")), ids=lambda p: p.stem)
def test_an_example_is_the_shipped_network_of_its_name(path):
    example = archdsl.load(path)
    if path.stem == "branches":
        assert example.output_shape == ((2, 64, 64), (2,))
    elif path.stem == "own_layer":
        assert (example.output_shape, example.params) == ((10,), 224 + 1168 + 170)
    elif path.stem == "siamese":
        assert example.params == 1595
    else:
        shipped = archdsl.load(path.stem)
        assert layers(example) == layers(shipped)
        assert example.name == shipped.name
        assert set(example.arguments) <= set(shipped.arguments)


def layers(net):
    """Every layer under its name, with its options, its shape and what it reads."""
    return list(net.graph.nodes(data=True))


@pytest.mark.parametrize("arguments", [{}, {"depth": 20, "alpha": 8, "rule": "multiplicative"}])
def test_the_flagship_is_a_member_of_its_family(arguments):
    member = archdsl.load("pyramidnet_a48", **{"alpha": 270, **arguments})
    assert layers(archdsl.load("pyramidnet_a270", **arguments)) == layers(member)


def test_the_table_in_the_docs_has_the_true_counts():
    text = (HERE.parents[1] / "docs" / "specs.md").read_text("utf-8")
    rows = re.findall(r"^\| `(\w+)` \| ([\d×]+) \| ([\d,]+) \| ([\d,]+) \|", text, re.MULTILINE)
    assert sorted(row[0] for row in rows) == files.shipped_names()
    for name, *cells in rows:
        net = archdsl.load(name)
        assert cells == ["×".join(map(str, net.input_shape)), f"{net.params:,}", f"{net.macs:,}"]
