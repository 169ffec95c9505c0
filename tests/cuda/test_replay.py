"""A module that replays CUDA graphs behaves as its plain form does, whatever is done to it."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.gpu_pair import Pair, loss_of, train_step
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import archdsl
from archdsl.engine.plan import Plan


def first(model, kind):
    return next(layer for layer in model.body.modules() if isinstance(layer, kind))


def norm(model):
    return first(model, nn.BatchNorm2d)


def conv(model):
    return first(model, nn.Conv2d)


def infer(model, x):
    with torch.no_grad():
        return model(x)


@pytest.mark.parametrize("kind", ["pyramid", "dense", "heads"])
def test_the_fourth_step_and_those_after_it_are_replayed(device, replays, kind):
    pair = Pair(device, kind).check(times=3)
    assert replays() == 0
    pair.check(times=3)
    assert replays() == 6


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [False, True])
def test_inference_is_replayed_and_follows_the_weights(device, replays, mode, training):
    pair = Pair(device)
    pair.each(lambda model: model.train(training))
    pair.warm(mode()(lambda model, x: model(x.clone())))
    pair.each(lambda model: conv(model).weight.data.mul_(2))
    pair.check(infer)
    assert replays() == 3


def test_odd_channel_counts_are_aligned(device):
    assert "zeros appended" in archdsl.explain(Pair(device).warm().fast)


def test_an_edit_to_a_block_is_replayed_too(device, replays, monkeypatch):
    pair = Pair(device)
    for kind in {type(next(model.body.children())) for model in (pair.fast, pair.plain)}:
        monkeypatch.setattr(kind, "forward", lambda *a, f=kind.forward: torch.sigmoid(f(*a)))
    pair.warm()
    assert replays() == 4


def test_dropout_draws_what_the_plain_module_draws(device, replays):
    pair = Pair(device, "dropout").warm()
    assert replays() == 4
    x = torch.randn(4, 3, 8, 8, device=device, dtype=torch.float64)
    pair.check(lambda model, _: [train_step(model, x) for _ in range(3)])
    pair.each(lambda model: setattr(model.drop, "p", 0.1))
    pair.check(times=8)


def test_parameters_may_move_between_forward_and_backward(device, replays):
    def sharded(model, x):
        """As FSDP2 does, which frees the parameters after forward and gathers them again."""
        y = model(x)
        for weight in model.parameters():
            storage, values = weight.untyped_storage(), weight.detach().clone()
            storage.resize_(0)
            squatters.append(torch.full_like(values, torch.nan))
            storage.resize_(values.nbytes)
            weight.data.copy_(values)
        loss_of(y).backward()
        return y

    squatters, pair = [], Pair(device).warm()
    replays()
    pair.check(sharded)
    assert replays() == 1
    pair.check(sharded, times=8)


def test_a_capture_that_fails_restores_the_stream_and_the_generator(device, replays, monkeypatch):
    pair, run, stream = Pair(device, "dropout"), Plan.run, torch.cuda.current_stream()

    def spoiled(*args):
        outputs = run(*args)
        if torch.cuda.is_current_stream_capturing():
            if device.type == "cpu":
                raise RuntimeError("operation not permitted when stream is capturing")
            torch.cuda.synchronize()
        return outputs

    monkeypatch.setattr(Plan, "run", spoiled)
    pair.warm()
    assert (replays(), torch.cuda.current_stream()) == (0, stream)
    assert "the capture failed" in archdsl.explain(pair.fast)


def test_the_optimised_copy_is_replayed_with_its_norms_folded(device, replays):
    pair = Pair(device).check(times=2)
    pair.fast = archdsl.optimize(pair.fast)
    for _ in range(5):
        x = torch.randn(4, 3, 8, 8, device=device, dtype=torch.float64)
        torch.testing.assert_close(pair.fast(x), infer(pair.plain.eval(), x))
    assert replays() == 2
    assert "folded" in archdsl.explain(pair.fast)


def test_a_default_device_does_not_stop_replay(device, replays):
    with device:
        Pair(device).warm()
    assert replays() == 4


def test_epochs_alternate_between_two_recordings(device, replays):
    pair = Pair(device)
    for _ in range(2):
        replays()
        pair.each(nn.Module.train)
        pair.warm().check(shape=(3, 3, 8, 8))
        pair.each(nn.Module.eval)
        pair.warm(infer)
    assert replays() == 15


def test_outputs_and_gradients_survive_later_steps(device):
    def step(model, x):
        kept = []
        for scale in (1, 2, 3):
            y = model(leaf := (x * scale).requires_grad_())
            kept.append((y, torch.autograd.grad(loss_of(y), [leaf, *model.parameters()])))
        return kept

    Pair(device).check(step, times=3)


def accumulate(model, x):
    return [train_step(model, x * scale) for scale in (1, 2, 3)]


def two_forwards(model, x):
    a, b = model(x), model(x + 1)
    loss_of(a * b).backward()
    return a, b


def retain_graph(model, x):
    y = model(x)
    y.sum().backward(retain_graph=True)
    train_step(model, x + 1)
    loss_of(y).backward()
    return y


def abandon_a_forward(model, x):
    model(x + 1)
    return train_step(model, x)


def penalise_the_gradient(model, x):
    (slope,) = torch.autograd.grad(loss_of(model(x.requires_grad_())), x, create_graph=True)
    model(x * 2)
    slope.square().sum().backward()
    return slope, x.grad


def third_derivative(model, x):
    value = loss_of(model.eval()(x.requires_grad_()))
    for _ in range(3):
        value = torch.autograd.grad(value, x, create_graph=True)[0].square().sum()
    return value


def batched_gradients(model, x):
    y = model(x.requires_grad_())
    seeds = torch.stack([y, y * y]).detach()
    return torch.autograd.grad(y, x, seeds, is_grads_batched=True)


def change_the_output(model, x):
    y = model(x).mul_(2)
    loss_of(y).backward()
    return y


def evaluate_before_backward(model, x):
    y = model.train()(x)
    model.eval()
    loss_of(y).backward()
    return y


def name_the_input(model, x):
    return model(x=x)


@pytest.mark.parametrize(
    "step",
    [
        *(accumulate, two_forwards, retain_graph, abandon_a_forward, penalise_the_gradient),
        *(third_derivative, batched_gradients, change_the_output, evaluate_before_backward),
        name_the_input,
    ],
)
@pytest.mark.parametrize("kind", ["pyramid", "dense"])
def test_ways_to_use_autograd(device, replays, kind, step):
    Pair(device, kind).check(step, times=6)
    assert replays() > 0


def test_autograd_still_refuses_a_spent_graph_and_changed_weights(device):
    pair = Pair(device).warm()
    x = torch.randn(4, 3, 8, 8, device=device, dtype=torch.float64)
    with pytest.raises(RuntimeError, match="second time"):
        train_step(pair.fast, x).sum().backward()
    y = pair.fast(x)
    pair.fast.head.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("hooked", [False, True])
def test_an_unused_output_leaves_its_gradients_unset(device, hooked):
    pair = Pair(device, "heads").warm()
    if hooked:
        pair.each(lambda model: [p.register_hook(lambda g: g * 2) for p in model.parameters()])
    pair.check(lambda model, x: loss_of(model(x)[0]).backward())


def test_one_output_can_be_differentiated_by_another(device):
    def step(model, x):
        features, logits = model(x)
        return torch.autograd.grad(loss_of(logits), features)

    Pair(device, "chained").warm(step)


class Written(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.code = code
        self.a, self.b = (nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)) for _ in "ab")

    def forward(self, x):
        return self.code(self, x)


def one_backward_each(model, x):
    for y in model(x):
        loss_of(y).backward()


def hook_every_gradient(model, x):
    seen = []
    handles = [p.register_hook(lambda grad: grad.clamp(-1, 1)) for p in model.parameters()]
    handles += [p.register_post_accumulate_grad_hook(seen.append) for p in model.parameters()]
    loss_of(model(x)[0]).backward()
    for handle in handles:
        handle.remove()
    return len(seen)


def add_to_the_input(model, x):
    h = x.requires_grad_() * 2
    h += model(h)
    loss_of(h).backward()
    return x.grad


def update_the_biases_first(model, x):
    y = model(x)
    for layer in (*model.a, *model.b):
        layer.bias.detach().add_(1)
    loss_of(y).backward()


@pytest.mark.parametrize(
    ("code", "step"),
    [
        (lambda m, x: (m.a(x), m.b(x)), one_backward_each),
        (lambda m, x: (m.b(m.a(x).detach()),), hook_every_gradient),
        (lambda m, x: (y := m.a(x), m.b(y))[::-1], hook_every_gradient),
        (lambda m, x: (lambda y: (y.tanh(), m.b(y)))(m.a(x)), hook_every_gradient),
        (lambda m, x: m.a(x + 1), add_to_the_input),
        (lambda m, x: m.b(m.a(x).relu()), update_the_biases_first),
        (lambda m, x: m.a(x)[:, :2], lambda model, x: model(x).stride()),
        (lambda m, x: m.a(x)[:, [2, 0]], train_step),
    ],
)
def test_a_replay_ties_nothing_together_that_plain_leaves_apart(device, code, step):
    pair = Pair(device)
    pair.plain = Written(code).to(device, torch.float64)
    pair.fast = archdsl.speed_up(copy.deepcopy(pair.plain))
    pair.check(step, times=6)


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = []

    def forward(self, x):
        self.calls.append(None)
        return x * len(self.calls)


def replace_weight(model):
    conv(model).weight = nn.Parameter(conv(model).weight.detach() * 2)


def transpose_weight(model):
    conv(model).weight.data = conv(model).weight.data.transpose(2, 3)


def new_head(model):
    model.head = nn.Linear(model.head.in_features, 2).to(model.head.weight)


CHANGES = {
    "forward hook": lambda m: conv(m).register_forward_hook(lambda _, x, y: y * 2),
    "pre-hook": lambda m: norm(m).register_forward_pre_hook(lambda _, x: x[0].square()),
    "backward hook": lambda m: conv(m).register_full_backward_hook(lambda _, g, h: (g[0] * 2,)),
    "root hook": lambda m: m.register_forward_hook(lambda _, x, y: y * 2),
    "parameter hook": lambda m: conv(m).weight.register_hook(lambda g: g * 2),
    "own forward": lambda m: setattr(norm(m), "forward", torch.tanh),
    "foreign layer": lambda m: m.body.add_module("drifting", Drifting()),
    "stock layer": lambda m: setattr(m, "stem", nn.Sequential(m.stem, nn.Sigmoid())),
    "new head": new_head,
    "no head": lambda m: setattr(m, "head", nn.Identity()),
    "one norm in eval": lambda m: norm(m).eval(),
    "eval": nn.Module.eval,
    "momentum": lambda m: setattr(norm(m), "momentum", 0.7),
    "cumulative average": lambda m: setattr(norm(m), "momentum", None),
    "eps": lambda m: setattr(norm(m), "eps", 0.5),
    "frozen weight": lambda m: conv(m).requires_grad_(False),
    "frozen body": lambda m: [m.requires_grad_(False), m.head.requires_grad_()],
    "new parameter": replace_weight,
    "new data": lambda m: setattr(conv(m).weight, "data", conv(m).weight.data * 2),
    "same memory": transpose_weight,
    "new buffer": lambda m: setattr(norm(m), "running_var", norm(m).running_var * 3),
    "reset statistics": lambda m: norm(m).reset_running_stats(),
    "assigned state": lambda m: m.load_state_dict(copy.deepcopy(m.state_dict()), assign=True),
    "round trip": lambda m: m.float().double(),
    "channels last": lambda m: m.to(memory_format=torch.channels_last),
    "pruned": lambda m: prune.l1_unstructured(conv(m), "weight", 0.5),
    "parametrised": lambda m: parametrizations.weight_norm(conv(m)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_recording_takes_effect(device, change):
    pair = Pair(device).check(times=4)
    pair.each(CHANGES[change])
    pair.check(times=8)  # Long enough to record again, where that is allowed.


def test_replay_resumes_once_a_hook_is_removed(device, replays):
    pair = Pair(device).warm()
    with conv(pair.fast).register_forward_hook(lambda *_: None):
        replays()
        pair.check()
        assert replays() == 0
    pair.check(times=7)
    assert replays() > 0


def count_flops(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


def hook_every_module(model, x):
    with nn.modules.module.register_module_forward_hook(
        lambda layer, x, y: y * 2 if isinstance(layer, nn.Conv2d) else y
    ):
        return train_step(model, x)


class DoubleLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return result * 2 if func is nn.functional.linear else result


def intercept_functions(model, x):
    with DoubleLinear():
        return train_step(model, x)


def checkpointed(model, x):
    return train_step(lambda x: checkpoint(model, x, use_reentrant=False), x)


def in_another_thread(model, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(train_step, model, x).result()


def forward_mode(model, x):
    return torch.func.jvp(model.eval(), (x,), (x.cos(),))


@pytest.mark.parametrize(
    "step",
    [
        *(count_flops, hook_every_module, intercept_functions, checkpointed),
        *(in_another_thread, forward_mode),
    ],
)
def test_a_watched_call_is_not_replayed(device, replays, step):
    pair = Pair(device).warm()
    replays()
    pair.warm(step)
    assert replays() == 0


def test_nothing_is_recorded_while_another_thread_may_use_the_device(device, replays):
    stop = threading.Event()
    thread = threading.Thread(target=stop.wait)
    thread.start()
    try:
        Pair(device).warm()
    finally:
        stop.set()
        thread.join()
    assert replays() == 0


def test_nothing_is_recorded_on_a_crowded_device(device, replays, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**32, 2**34))
    Pair(device).warm()
    assert replays() == 0


def test_shapes_that_keep_changing_are_not_recorded(device, replays):
    pair = Pair(device)
    for batch in [*range(2, 9)] * 4:
        pair.check(shape=(batch, 3, 8, 8))
    assert replays() == 0


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_records_for_itself(device, replays, duplicate):
    pair = Pair(device).warm()
    original, pair.fast = pair.fast, duplicate(pair.fast)
    state = copy.deepcopy(original.state_dict())
    replays()
    pair.warm()
    assert replays() == 4
    torch.testing.assert_close(original.state_dict(), state, rtol=0, atol=0)


def test_recordings_die_with_their_module(device):
    pair = Pair(device).warm()
    loss = train_step(pair.fast, torch.randn(4, 3, 8, 8, device=device, dtype=torch.float64))
    layer = weakref.ref(conv(pair.fast))
    del pair
    gc.collect()
    assert loss.grad_fn is not None
    assert layer() is None
