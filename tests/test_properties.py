"""Seeded properties of the whole compiler."""

import pytest
import torch
from support.any_spec import any_spec, damaged
from support.counting import measure, shapes

import archdsl
from archdsl import files


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(60))
def test_a_random_spec_runs_with_the_predicted_shapes_and_counts(seed):
    net = archdsl.parse(any_spec(seed))
    plain, tuned = net.to_torch(plain=True).double(), net.to_torch().double()
    x = torch.randn(2, *net.input_shape, dtype=torch.double)
    output, params, macs = measure(plain, x)
    assert (shapes(output), params, macs) == (net.output_shape, net.params, net.macs)
    tuned.load_state_dict(plain.state_dict())
    torch.testing.assert_close(tuned.eval()(x), output)

    # Every layer of the graph that is a submodule has the shape that the graph gives it.
    seen = {}
    for name, module in plain.named_modules():
        if name in net.graph:
            module.register_forward_hook(lambda _, __, y, name=name: seen.update({name: shapes(y)}))
    plain(x)
    assert seen == {name: net.graph.nodes[name]["shape"] for name in seen}


@pytest.mark.parametrize("batch", range(4))
def test_damaged_text_gives_a_result_or_a_spec_error(batch):
    flagship = (files.SPECS / "pyramidnet_a270.arch").read_text("utf-8")
    outcomes = set()
    for seed in range(batch * 100, (batch + 1) * 100):
        text = damaged(flagship if seed % 4 == 0 else any_spec(seed), seed)
        try:
            net = archdsl.parse(text)
        except archdsl.SpecError as error:
            outcomes.add("error")
            assert str(error)
        else:
            outcomes.add("result")
            compile(net.source(), "net.py", "exec")
    assert outcomes == {"error", "result"}
