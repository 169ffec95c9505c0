"""Whatever the graph and its hierarchy, the text gives that graph, and the pairing its weights."""

import pytest
import torch
from support.any_spec import any_spec
from support.figures import tangled_spec
from support.spec_listings import listing_of, regrouped, varied_spec
from support.token_specs import token_spec
from support.wired_spec import wired_spec

import archdsl
from archdsl.importer import structure as package
from archdsl.importer.structure import Style, structure, written
from archdsl.importer.structure.pairing import Mismatch, pair
from archdsl.importer.structure.tidy import tidy
from archdsl.runtime.examples import example_inputs
from archdsl.syntax.format import format_source

MAKERS = [any_spec, tangled_spec, token_spec, wired_spec, varied_spec]


def seeds(quick, slow):
    return [s if s in quick else pytest.param(s, marks=pytest.mark.slow) for s in range(slow)]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", seeds((0, 7), 20))
def test_the_written_network_computes_the_same_with_the_paired_weights(make, seed):
    source = archdsl.parse(make(seed))
    listing = listing_of(source)
    found = structure(regrouped(listing, seed) if seed % 2 else listing)
    theirs, ours = source.to_torch(plain=True).eval(), found.network.to_torch(plain=True).eval()
    for step in listing.steps:
        if step.weights:
            home = next(iter(step.weights.values())).key.rpartition(".")[0]
            state = theirs.get_submodule(home).state_dict()
            ours.get_submodule(found.prefix(step)).load_state_dict(state)
    inputs = example_inputs(source.ir, batch=2)
    assert found.network.params == source.params
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), equal_nan=True)


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("seed", seeds((0, 1, 2, 10, 19), 100))
def test_every_style_holds_under_any_hierarchy(make, seed):
    source = archdsl.parse(make(seed))
    for listing in listing_of(source), regrouped(listing_of(source), seed):
        for style in Style:
            network = written(listing, style).network
            assert source.diff(network)["changes"] == []
            assert format_source(network.sources[0]) == network.sources[0].text
            assert source.warnings or all("twice" in w.message for w in network.warnings)


@pytest.mark.parametrize(
    "wrong",
    [
        "a: conv(4, 3)\n concat(a -> relu, a -> tanh, conv(4, 1))",
        "a: conv(4, 3)\n concat(a -> tanh, a -> relu, conv(4, 3))",
        "a: conv(4, 3)\n concat(a -> relu, input -> conv(4, 3) -> tanh, conv(4, 3))",
        "shared c = conv(4, 3)\n a: c\n concat(a -> relu, a -> tanh, c)",
    ],
)
def test_a_text_of_another_network_is_caught(wrong):
    def network(body):
        return archdsl.parse(f"network N {{\n input 4x8x8\n {body}\n}}")

    right = network("a: conv(4, 3)\n concat(a -> relu, a -> tanh, conv(4, 3))")
    with pytest.raises(Mismatch):
        pair(tidy(listing_of(right)), network(wrong).ir)


def test_a_plainer_style_takes_over_from_a_wrong_text(monkeypatch):
    write = package.write_spec

    def faulty(name, net, style):
        text = write(name, net, style)
        return text.replace("relu", "gelu") if style is Style.FULL else text

    monkeypatch.setattr(package, "write_spec", faulty)
    found = structure(listing_of(source := archdsl.load("resnet20")))
    assert found.style is Style.BLOCKS
    assert source.diff(found.network)["changes"] == []
