"""A block that is made from an earlier one is the block that its text gives."""

import random

import pytest
from support.any_spec import any_spec
from support.shipped import each_shipped_name
from support.sized_spec import any_arguments, sized_spec

import archdsl
from archdsl import files
from archdsl.backends.pytorch import generate
from archdsl.elaborate.network import elaborate
from archdsl.elaborate.program import link
from archdsl.elaborate.settings import as_text
from archdsl.ir.graph import distinct_blocks
from archdsl.ir.unfold import open_all, unfold


def outcome(program, settings, line_shapes):
    try:
        graph = elaborate(program, settings, line_shapes, hints=False).graph
    except archdsl.SpecError as error:
        return str(error), 0
    view, blocks = unfold(graph.root, open_all), list(distinct_blocks(graph.root))
    layers = [(node.name, *node[1:8]) for node in view.nodes]
    arguments = [(block.name, block.arguments, block.params) for block in blocks]
    replayed = sum(bool(block.derivation and block.derivation.like) for block in blocks)
    return (layers, view.shapes, view.strides, arguments, generate(graph).text), replayed


def replays_in(source, arguments):
    """Collecting each line's shapes makes every block run its text."""
    program, settings = link(source), {name: as_text(name, v) for name, v in arguments.items()}
    (made, replayed), (expected, none) = (outcome(program, settings, s) for s in (None, {}))
    assert (made, none) == (expected, 0)
    return replayed


@pytest.mark.parametrize("name", each_shipped_name())
def test_shipped_specs(name):
    replayed = replays_in(files.read_source(files.find_spec(name)), {})
    assert replayed > 30 or not name.startswith(("pyramid", "dense"))


@pytest.mark.parametrize(
    "start", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(50, 3000, 50))]
)
def test_random_specs(start):
    replayed = 0
    for seed in range(start, start + 50):
        replayed += replays_in(files.text_source(any_spec(seed, seed % 2), "any"), {})
        arguments = any_arguments(random.Random(seed))
        replayed += replays_in(files.text_source(sized_spec(seed, seed % 2), "sized"), arguments)
    assert replayed > 100
