"""Whatever the graph and its hierarchy, the text gives that graph, and the pairing its weights."""

import pytest
import torch
from support.any_spec import any_spec
from support.figures import tangled_spec
from support.spec_listings import listing_of
from support.token_specs import token_spec
from support.wired_spec import wired_spec

import archdsl
from archdsl.importer.structure import structure
from archdsl.runtime.examples import example_inputs


@pytest.mark.parametrize("make", [any_spec, tangled_spec, token_spec, wired_spec])
@pytest.mark.parametrize("seed", range(5))
def test_the_written_network_computes_the_same_with_the_paired_weights(make, seed):
    source = archdsl.parse(make(seed))
    written = structure(listing_of(source))
    theirs, ours = source.to_torch(plain=True).eval(), written.network.to_torch(plain=True).eval()
    for step in written.layers:
        if step.weights:
            home = next(iter(step.weights.values())).key.rpartition(".")[0]
            state = theirs.get_submodule(home).state_dict()
            ours.get_submodule(written.prefix(step)).load_state_dict(state)
    inputs = example_inputs(source.ir, batch=2)
    assert written.network.params == source.params
    torch.testing.assert_close(ours(*inputs), theirs(*inputs), equal_nan=True)
