"""`shared`: one set of weights, against the same networks written by hand."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support.counting import measure
from support.sharing_spec import sharing_spec

import archdsl
from archdsl.analysis.levels import LEVELS
from archdsl.analysis.summary import summarise

EXAMPLES = Path(__file__).parents[1] / "specs" / "examples"
EVERYWHERE = """
block level(head, width) {
  conv(width, 1) -> head
}
block twin(width) {
  shared own = conv(width, 3) -> bn
  own -> relu -> own
  level(own, width)
}
network Everywhere(width = 8, n = 3) {
  input 3x16x16
  shared late = conv(width, 3) -> bn -> relu
  shared one = conv(width, 3)
  shared both = one -> late
  first: level(late, width)
  second: conv(width, 1) -> one -> relu
  stage again: n x one
  stage twins: n x twin(width)
  stage bodies: 2 x residual {
    shared inner = conv(width, 1)
    inner -> level(inner, width)
  }
  for k in range(2) {
    shared step = conv(width, 1)
    pass: max_pool(2) -> both -> step -> step
  }
  add(one, late)
}
"""


def network(body, shape="4x8x8"):
    return archdsl.parse(f"network N {{\ninput {shape}\n{body}\n}}")


def test_a_siamese_network_is_one_tower_called_twice():
    net = archdsl.load(EXAMPLES / "siamese.arch")
    model, (a, b) = net.to_torch(), torch.randn(2, 3, 1, 8, 8)
    state = model.state_dict()
    assert [*dict.fromkeys(key.rpartition(".")[0] for key in state)] == [
        *("tower.conv1", "tower.linear1", "linear1")
    ]

    def tower(x):
        x = F.conv2d(x, state["tower.conv1.weight"], state["tower.conv1.bias"], padding=1)
        return F.linear(x.relu().flatten(1), *model.tower.linear1.parameters())

    torch.testing.assert_close(model(a, b), model.linear1(torch.cat([tower(a), tower(b)], 1)))
    assert net.source().count("self.tower(") == 2 and "store_once" not in net.source()


def test_weights_count_once_and_their_macs_at_each_use():
    net = archdsl.parse(EVERYWHERE)
    _, params, macs = measure(net.to_torch(plain=True), torch.randn(2, 3, 16, 16))
    assert (net.params, net.macs) == (params, macs)
    for level in LEVELS:
        assert sum(row.params for row in summarise(net.ir, level).rows) == params
    assert sum(layer["params"] for layer in json.loads(net.to_json())["layers"]) == params
    assert "<svg" in net.draw().content and not net.warnings


def test_weights_are_stored_once_and_each_instance_has_its_own():
    net, x = archdsl.parse(EVERYWHERE), torch.randn(2, 3, 16, 16)
    model, other = net.to_torch().eval(), net.to_torch().eval()
    state = model.state_dict()
    assert {*state} == {*dict(model.named_parameters()), *dict(model.named_buffers())}
    assert {"twins.0.own.conv1.weight", "twins.2.own.conv1.weight", "step2.weight"} <= {*state}
    other.load_state_dict(state)
    holder = torch.nn.ModuleDict({"inner": net.to_torch().eval()})
    holder.load_state_dict(torch.nn.ModuleDict({"inner": model}).state_dict(), assign=True)
    copies = [other, holder.inner, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    for each in copies:
        assert each.state_dict().keys() == state.keys()
        torch.testing.assert_close(each(x), model(x))
    del state["one.weight"]
    with pytest.raises(RuntimeError, match=r"Missing key.*one\.weight"):
        other.load_state_dict(state)


def test_the_module_scripts_and_traces_and_the_engine_gives_its_gradients():
    net, x = archdsl.parse(EVERYWHERE), torch.randn(2, 3, 16, 16, dtype=torch.double)
    plain, fast = net.to_torch(plain=True).double(), net.to_torch().double()
    fast.load_state_dict(plain.state_dict())
    for model in (plain, fast):
        model(x).square().sum().backward()
    torch.testing.assert_close(*[[p.grad for p in m.parameters()] for m in (fast, plain)])
    for made in (torch.jit.script(plain.eval()), torch.fx.symbolic_trace(plain)):
        torch.testing.assert_close(made(x), plain(x))


def test_the_class_takes_other_arguments():
    net = archdsl.parse(EVERYWHERE)
    built = type(net.to_torch(plain=True))(width=5, n=2).state_dict()
    wanted = net.set(width=5, n=2).to_torch().state_dict()
    assert {k: v.shape for k, v in built.items()} == {k: v.shape for k, v in wanted.items()}


def test_the_class_refuses_arguments_for_which_the_uses_would_not_fit():
    body = "input 4x8x8\nshared f = conv(3, 1)\nconv(a, 1) -> f -> conv(b, 1) -> f"
    made = type(archdsl.parse(f"network N(a = 2, b = 2) {{\n{body}\n}}").to_torch())
    assert made(a=5, b=5).f.in_channels == 5
    with pytest.raises(ValueError, match="b == a"):
        made(a=5)


def test_a_shared_chain_keeps_the_defaults_and_replacements_of_its_own_place():
    net = network(
        "shared f = conv(4, 3) -> relu\nf\ndefault conv(bias = false)\nreplace relu = gelu\nf"
    )
    assert [data["op"] for _, data in net.graph.nodes(data=True)][1:] == ["conv", "relu"] * 2
    assert net.params == 148


def test_weights_whose_first_use_is_left_out_are_built_for_the_next():
    net = network("shared f = conv(4, 3)\na: f\nb: input -> max_pool(2) -> f\noutput b")
    assert net.to_torch()(torch.randn(1, 4, 8, 8)).shape == (1, 4, 4, 4)
    assert net.params == 148 == net.backbone("a").params


def test_a_shared_chain_may_read_a_label_that_is_also_its_input():
    net = network("side: tanh\nshared f = add(conv(4, 1), side)\nf -> f")
    model, x = net.to_torch(), torch.randn(1, 4, 8, 8)
    side = x.tanh()
    torch.testing.assert_close(model(x), model.f.conv1(model.f.conv1(side) + side) + side)


def test_a_shared_backbone_gives_its_levels_as_streams():
    levels = "use resnet18\nblock levels {\nbody: ResNet18\n[body.layer1, body.layer2]\n}"
    body = "shared f = levels\nold: f\ninput later: 3x32x32\nnew: later -> f"
    changes = "[old[k] - new[k] for k in range(2)]"
    net = archdsl.parse(f"{levels}\nnetwork N {{\ninput 3x32x32\n{body}\n{changes}\n}}")
    x = torch.randn(1, 3, 32, 32)
    assert [y.abs().sum() for y in net.to_torch().eval()(x, x)] == [0, 0]
    assert net.params == archdsl.load("resnet18").backbone("layer2").params


def test_diff_tells_shared_weights_from_separate_ones():
    one, two = (network(f"{word} f = conv(4, 3)\na: f\nb: f") for word in ("shared", "let"))
    assert (one.params, one.macs) == (two.params / 2, two.macs)
    assert "shares its weights" in str(two.diff(one))


def test_shared_stays_free_as_a_name():
    text = "block shared { relu }\nnetwork N {\ninput 4x8x8\nshared if true else tanh\nshared\n}"
    assert [data["op"] for _, data in archdsl.parse(text).graph.nodes(data=True)][1:] == [
        "relu"
    ] * 2


def test_a_shared_chain_inside_another_keeps_its_weights_when_a_block_is_given_both():
    body = "shared t = conv(2, 1)\nshared q = t -> tanh\nfirst: conv(2, 1)\npair(t, q)"
    pair = "block pair(first, second) { first -> relu -> second }"
    model = archdsl.parse(f"{pair}\nnetwork N {{\ninput 2x4x4\n{body}\n}}").to_torch()
    x = torch.randn(1, 2, 4, 4)
    torch.testing.assert_close(model(x), model.t(model.t(model.first(x)).relu()).tanh())


@pytest.mark.parametrize(
    "seed", [*range(25), *[pytest.param(n, marks=pytest.mark.slow) for n in range(25, 500)]]
)
def test_random_sharing_gives_the_outputs_and_gradients_of_plain_torch(seed):
    spec, function, weights = sharing_spec(seed)
    net, x = archdsl.parse(spec), torch.linspace(-1, 1, 8).view(1, 2, 2, 2).double()
    model = net.to_torch(plain=True).double()
    ours, theirs = model(x.requires_grad_()), function(x)
    torch.testing.assert_close(ours, theirs)
    (ours.sum() + theirs.sum()).backward()
    used = [weight for weight in weights if weight.grad is not None]
    gradients = [sorted(w.grad.sum().item() for w in each) for each in (model.parameters(), used)]
    assert gradients[0] == pytest.approx(gradients[1])
    assert net.params == 2 * len(used) == 2 * len(model.state_dict())
