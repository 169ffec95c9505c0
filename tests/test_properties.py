"""Seeded properties of the whole compiler."""

import pytest
import torch
from support.any_spec import any_spec, damaged
from support.counting import measure, shapes
from support.wired_spec import read_graph, wired_spec

import archdsl
from archdsl import files


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("tensors", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_a_random_spec_runs_with_the_predicted_shapes_and_counts(seed, tensors):
    net = archdsl.parse(any_spec(seed, tensors))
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


@pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "seed", [*range(30), *[pytest.param(s, marks=pytest.mark.slow) for s in range(30, 400)]]
)
def test_streams_and_shared_weights_run_as_their_graph_says(seed):
    net, x = archdsl.parse(wired_spec(seed)), torch.randn(2, 2, 5, 5)
    model = net.to_torch(plain=True)
    output, params, macs = measure(model, x)
    assert (shapes(output), params, macs) == (net.output_shape, net.params, net.macs)
    state, listed = model.state_dict(), [*output] if type(output) is tuple else [output]
    assert sum(tensor.numel() for tensor in state.values()) == params
    torch.testing.assert_close(listed, read_graph(net.ir, state, x))
    assert sum(data["params"] for _, data in net.graph.nodes(data=True)) == params
    wider = type(model)(w=4).state_dict()
    assert shapes_by_key(wider) == shapes_by_key(net.set(w=4).to_torch(plain=True).state_dict())
    if seed % 5 == 0:
        torch.testing.assert_close(torch.jit.script(model)(x), output)
        torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), output)
        assert "<svg" in net.draw().content and net.summary("block")["params"] == params
    for feature in net.features[:2]:
        assert net.backbone(feature.name).to_torch(plain=True).state_dict().keys() <= state.keys()


def shapes_by_key(state):
    return {key: tensor.shape for key, tensor in state.items()}


@pytest.mark.parametrize("batch", range(4))
def test_damaged_text_gives_a_result_or_a_spec_error(batch):
    flagship = (files.SPECS / "pyramidnet_a270.arch").read_text("utf-8")
    outcomes = set()
    for seed in range(batch * 100, (batch + 1) * 100):
        text = wired_spec(seed) if seed % 2 else any_spec(seed, seed % 8 == 2)
        text = damaged(flagship if seed % 4 == 0 else text, seed)
        try:
            net = archdsl.parse(text)
        except archdsl.SpecError as error:
            outcomes.add("error")
            assert str(error)
        else:
            outcomes.add("result")
            compile(net.source(), "net.py", "exec")
    assert outcomes == {"error", "result"}
