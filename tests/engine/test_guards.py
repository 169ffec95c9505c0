"""Whatever Python a module runs, and whatever then changes, the engine gives what it gives."""

import copy
import enum
import functools
import gc
import itertools
import math
import pickle
import random
import signal
import sys
import threading
import types
import warnings
import weakref
from collections import namedtuple
from collections.abc import Iterable

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import archdsl
from archdsl.engine.guards import allowed, inspection

THIS = sys.modules[__name__]
SCALE, TABLE, COUNT = 2.0, {"scale": [2.0]}, 0
SETTINGS = types.ModuleType("settings")
SETTINGS.scale = 2.0
TICKS = itertools.count(2)
Both = namedtuple("Both", "first second")


class Mode(enum.Enum):
    ON = 1


class Options:
    shared = 2.0

    def __init__(self):
        self.scale = 2.0

    @property
    def twice(self):
        return 2 * self.scale


class Net(nn.Module):
    """`code(self, y)` runs on what the first block gives."""

    def __init__(self, code):
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU())
            for _ in range(2)
        )
        self.code, self.options, self.scales, self.log = code, Options(), [2.0], []
        self.factor = torch.tensor(2.0)
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.code(self, self.first(x))


def pair(code):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Net(code).double())
    return archdsl.speed_up(models[0]), models[1]


def assert_same_calls(fast, plain, calls=3):
    for seed in range(calls):
        results = []
        for model in fast, plain:
            random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
            x = torch.randn(2, 3, 5, 5, dtype=torch.float64)
            results.append((model(x), x, model.state_dict(), model.log, random.random()))
        torch.testing.assert_close(*results)


def is_planned(model):
    return "runs on the engine" in archdsl.explain(model).splitlines()[0]


def scaled(y, by=2.0):
    return y * by


def with_closure():
    scale = 2.0

    def code(self, y):
        return y * scale

    def change(value):
        nonlocal scale
        scale = value

    code.change = change
    return code


def on_both(name, value):
    return lambda patch, models: [patch.setattr(m, name, copy.copy(value)) for m in models]


def each(change):
    return lambda patch, models: [change(model) for model in models]


CLOSURE = with_closure()
CHANGES = {
    "global": (lambda s, y: y * SCALE, lambda p, _: p.setattr(THIS, "SCALE", 3.0)),
    "item of a global": (
        lambda s, y: y * TABLE["scale"][0],
        lambda p, _: TABLE["scale"].insert(0, TABLE["scale"][0] + 1),
    ),
    "attribute of a Python module": (
        lambda s, y: y * SETTINGS.scale,
        lambda p, _: p.setattr(SETTINGS, "scale", 3.0),
    ),
    "builtin hidden by a new global": (
        lambda s, y: y * max(1, 2),
        lambda p, _: p.setattr(THIS, "max", min, raising=False),
    ),
    "closure": (CLOSURE, lambda p, _: CLOSURE.change(random.SystemRandom().random())),
    "default argument": (
        lambda s, y: scaled(y),
        lambda p, _: p.setattr(scaled, "__defaults__", (3,)),
    ),
    "reloaded code": (
        lambda s, y: scaled(y),
        lambda p, _: p.setattr(scaled, "__code__", (lambda y, by: y + by).__code__),
    ),
    "options": (lambda s, y: y * s.options.twice, each(lambda m: setattr(m.options, "scale", 3))),
    "class attribute": (
        lambda s, y: y * s.options.shared,
        lambda p, _: p.setattr(Options, "shared", 3.0),
    ),
    "list": (lambda s, y: y * math.prod(s.scales), each(lambda m: m.scales.append(3.0))),
    "computed name": (
        lambda s, y: y * getattr(s, "sca" + "les".lower())[0],
        each(lambda m: m.scales.insert(0, 3.0)),
    ),
    "new attribute": (
        lambda s, y: y * getattr(s, "extra", 1),
        each(lambda m: setattr(m, "extra", 3)),
    ),
    "tensor's values": (lambda s, y: y * s.factor, each(lambda m: m.factor.add_(1))),
    "another tensor": (lambda s, y: y * s.factor, on_both("factor", torch.tensor(3.0))),
    "order of layers": (lambda s, y: s.second(y), each(lambda m: m.second.append(m.second.pop(0)))),
    "patched class": (
        lambda s, y: y,
        lambda p, _: p.setattr(nn.Conv2d, "forward", lambda s, x: F.conv2d(x, s.weight.sign())),
    ),
    "patched root": (
        lambda s, y: y,
        lambda p, _: p.setattr(Net, "forward", lambda s, x: s.second(x)),
    ),
    "patched instance": (
        lambda s, y: y,
        each(lambda m: setattr(m.first[0], "_conv_forward", lambda x, w, b: F.conv2d(x, w * 2))),
    ),
    "patched function": (
        lambda s, y: y,
        lambda p, _: p.setattr(F, "relu", functools.wraps(F.relu)(lambda x, inplace: x.tanh())),
    ),
    "wrapped function": (
        lambda s, y: y,
        lambda p, _: p.setattr(F, "relu", lambda x, inplace, relu=F.relu: relu(x) + 1),
    ),
    "patched operator": (lambda s, y: y, lambda p, _: p.setattr(torch, "relu", torch.sin)),
    "patched method": (
        lambda s, y: y.cos(),
        lambda p, _: p.setattr(torch.Tensor, "cos", lambda x: x.sin(), raising=False),
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_anything_that_forward_reads_takes_effect(name, monkeypatch):
    code, change = CHANGES[name]
    fast, plain = pair(code)
    assert_same_calls(fast, plain)
    assert is_planned(fast)
    x = torch.randn(2, 3, 5, 5, dtype=torch.float64)
    before = copy.deepcopy(plain)(x)
    change(monkeypatch, (fast, plain))
    after = copy.deepcopy(plain)(x)
    assert before.shape != after.shape or not torch.allclose(before, after)
    assert_same_calls(fast, plain)


def counts_globally(self, y):
    global COUNT
    COUNT += 1
    return y


def remembers(self, y):
    self.log = [y]
    return y


def notes_by_item(self, y):
    self.scales[0] += 1
    return y * self.scales[0]


def swallows_errors(self, y):
    try:
        self.log.append(random.random())
    except BaseException:
        self.log.append(-1.0)
    return y


def without_gradients(self, y):
    with torch.no_grad():
        return self.second(y)


def writes_through_a_view(self, y):
    y = y * 1
    y[:, :1].neg_()
    return y


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)


UNPLANNABLE = {
    "random.random": lambda s, y: y * random.random(),
    "np.random": lambda s, y: y * np.random.rand(),
    "reads the values": lambda s, y: y if y.mean() > 0.4 else -y,
    "decide the shape": lambda s, y: y[y > 0.5],
    "nonzero": lambda s, y: y * len(y.nonzero()),
    "changes a list": lambda s, y: (s.log.append(y.sum()), y)[1],
    "a set or a dict": notes_by_item,
    "sets the attribute `log`": remembers,
    "`TICKS`": lambda s, y: y * (next(TICKS) // 2),
    "a tensor of its own, in place": lambda s, y: y * s.total.add_(1),
    "a `try`": swallows_errors,
    "a `with`": without_gradients,
    "another view": writes_through_a_view,
    "cannot see": lambda s, y: y * torch.Tensor([2.0]),
    "cannot watch": lambda s, y: Doubled.apply(y),
    "data_ptr": lambda s, y: y * bool(y.data_ptr()),
    "checkpoint": lambda s, y: checkpoint(s.second, y, use_reentrant=False),
}


@pytest.mark.parametrize("reason", UNPLANNABLE)
def test_other_python_runs_once_for_each_call_and_the_parts_are_still_fused(reason):
    fast, plain = pair(UNPLANNABLE[reason])
    assert_same_calls(fast, plain, calls=12)
    whole, part, *_ = archdsl.explain(fast).splitlines()
    assert whole.startswith("Net runs as plain PyTorch")
    assert reason in whole or "keep changing" in whole or reason == "checkpoint"
    assert part.startswith("first runs on the engine")
    assert "forward" not in vars(fast.first)


def test_a_global_counter_and_a_print_run_once_for_each_call(capsys):
    before, x = COUNT, torch.randn(2, 3, 5, 5).double()
    for code in counts_globally, lambda s, y: print("called") or y:
        fast, _ = pair(code)
        for _ in range(3):
            fast(x)
    assert (COUNT - before, capsys.readouterr().out) == (3, "called\n" * 3)


def test_a_checkpoint_inside_the_model_recomputes_what_it_saved():
    grads = []
    for model in pair(UNPLANNABLE["checkpoint"]):
        model(torch.ones(2, 3, 5, 5).double()).square().sum().backward()
        grads.append([weight.grad for weight in model.parameters()])
    torch.testing.assert_close(*grads)


PLANNABLE = {
    "isinstance": lambda s, y: y.sin() if isinstance(y, torch.Tensor) and torch.is_tensor(y) else y,
    "getattr": lambda s, y: getattr(y, "logits", y),
    "torch's random numbers": lambda s, y: F.dropout(y) + torch.rand(1),
    "shapes": lambda s, y: y.view(y.size(0), -1)[:, : y.shape[1]] / len(y),
    "containers": lambda s, y: {"a": [y, None, 3], "b": Both(y + 1, (y,))},
    "generators": lambda s, y: torch.cat(tuple(part * 2 for part in y.chunk(3, 1)), 1),
    "enumerations": lambda s, y: y * Mode.ON.value,
    "a layer used twice": lambda s, y: s.second(s.second(y) + s.first(y)),
    "views of an output": lambda s, y: (y, y.flatten(1), y[:, 0]),
    "several results": lambda s, y: y.max(1).values + torch.var_mean(y, 1)[0],
}


@pytest.mark.parametrize("name", PLANNABLE)
def test_ordinary_python_is_planned(name):
    fast, plain = pair(PLANNABLE[name])
    assert_same_calls(fast, plain)
    assert is_planned(fast)


def test_a_hook_leaves_only_its_own_block_to_plain_pytorch():
    model = archdsl.load("resnet20", depth=14).to_torch()
    with model.layer2[1].conv1.register_forward_hook(lambda *_: None):
        model(torch.randn(2, 3, 8, 8))
    lines = [line.split()[:4] for line in archdsl.explain(model).splitlines() if line[0] != " "]
    plain = [name for name, _, _, how in lines if how == "plain"]
    assert plain == ["ResNet20", "layer2", "layer2.1", "head"]  # The head has nothing to fuse.
    assert ["layer2.0", "runs", "on", "the"] in lines
    model(torch.randn(2, 3, 8, 8))
    assert is_planned(model)


def test_code_that_asks_for_a_function_mode_takes_the_path_that_it_always_does():
    """Without one, torch's encoder skips padded tokens and gives zeros for them."""

    def encoded(self, y):
        padding = torch.arange(3).expand(2, 3) > 1
        return self.encoder(y.flatten(2)[..., :24], src_key_padding_mask=padding)

    models = pair(encoded)
    layer = nn.TransformerEncoderLayer(24, 2, 8, batch_first=True)
    models[0].encoder = models[1].encoder = nn.TransformerEncoder(layer, 1).double()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        assert_same_calls(*[model.eval() for model in models])


def test_two_states_in_turn_each_keep_their_plan():
    fast, plain = pair(lambda s, y: y)
    for step in range(40):
        for model in fast, plain:
            model.requires_grad_(step % 2 == 0)
        assert_same_calls(fast, plain, calls=1)
        assert is_planned(fast)


def test_ever_new_shapes_stop_being_traced_until_one_repeats():
    fast, _ = pair(lambda s, y: y)
    for side in range(2, 20):
        fast(torch.randn(2, 3, side, 4).double())
    assert "shapes keep changing" in archdsl.explain(fast)
    for _ in range(3):
        fast(torch.randn(2, 3, 30, 4).double())
    assert is_planned(fast)


def test_an_input_that_is_also_a_weight_is_told_apart():
    fast, plain = pair(lambda s, y: y + s.first[0].weight)
    other = nn.Parameter(torch.randn(3, 3, 3, 3).double())
    torch.testing.assert_close(*[(m(m.first[0].weight), m(other)) for m in (fast, plain)])


def test_a_tensor_in_the_place_of_an_equal_number_gets_its_gradient():
    grads, x = [], torch.randn(2, 3, 5, 5).double()
    for model in pair(lambda s, y: y * s.options.scale):
        model(x)
        model.options.scale = torch.tensor(2.0, requires_grad=True)
        model(x).sum().backward()
        grads.append(model.options.scale.grad)
    torch.testing.assert_close(*grads)


def test_an_attribute_that_is_not_read_or_is_set_to_the_same_value_keeps_the_plan():
    fast, _ = pair(lambda s, y: y * s.options.scale)
    fast.step = 0
    for fast.step in range(20):
        fast.options.scale = float("2")
        fast(torch.randn(2, 3, 5, 5).double())
        assert is_planned(fast)


def test_statistics_that_are_frozen_parameters_are_updated_once():
    fast, plain = pair(lambda s, y: y)
    for norm in fast.first[1], plain.first[1]:
        norm.running_mean = nn.Parameter(norm.running_mean, requires_grad=False)
    assert_same_calls(fast, plain)


def test_a_trace_leaves_another_threads_work_alone(monkeypatch):
    def meanwhile():
        table[len(table)] = torch.rand(1).item()

    def after(self, call, outputs, after=inspection._Inspector.after):
        after(self, call, outputs)
        (thread := threading.Thread(target=meanwhile)).start()
        thread.join()
        calls.append(call)

    table, calls = {"scale": 2.0}, []
    fast, _ = pair(lambda s, y: (y * table["scale"]).sin())
    x = torch.randn(2, 3, 5, 5).double()
    monkeypatch.setattr(inspection._Inspector, "after", after)
    fast(x)
    meanwhile()
    assert len(set(table.values())) == len(calls) + 2 > 5


class Renaming(Net):
    def forward(self, batch):
        batch["out"] = batch.pop("in")
        return self.first(batch["out"])


def test_a_change_to_an_argument_happens():
    fast, batch = archdsl.speed_up(Renaming(None)), {"in": torch.randn(2, 3, 5, 5)}
    fast(batch)
    assert list(batch) == ["out"]


def test_outputs_that_are_views_of_one_map_share_its_memory():
    fast, _ = pair(lambda s, y: (y[:, :2], y[:, 1:]))
    with torch.no_grad():
        left, right = fast(torch.randn(2, 3, 5, 5).double())
    left.fill_(7)
    assert (right[:, 0] == 7).all()


def test_what_the_module_has_let_go_of_is_freed_by_its_next_call():
    fast, x = pair(lambda s, y: y * s.factor)[0], torch.randn(2, 3, 5, 5).double()
    fast.eval()(x), fast.train()(x)
    old = [weakref.ref(fast.first[0].weight)]
    fast.first[0] = nn.Conv2d(3, 3, 1).double()
    fast.factor = fast(x).sum()
    old.append(weakref.ref(fast.factor))
    fast(x)
    fast.factor = torch.tensor(1.0)
    gc.collect()
    assert [reference() for reference in old] == [None, None]


class Stateful(nn.Sequential):
    def __getstate__(self):
        return {**super().__getstate__(), "stored": len(self)}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Stateful(nn.BatchNorm2d(3)),
        lambda: nn.LSTM(5, 2),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.BatchNorm2d(3))),
    ],
)
def test_a_class_with_its_own_way_of_being_copied(make):
    model = archdsl.speed_up(make())
    x = torch.randn(3, 5, 5) if isinstance(model, nn.LSTM) else torch.randn(2, 3, 5, 5)
    wanted = model(x)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        torch.testing.assert_close(twin(x), wanted)


def test_explain_speaks_of_the_last_call_only():
    fast, x = pair(UNPLANNABLE["random.random"])[0], torch.randn(2, 3, 5, 5).double()
    fast(x)
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        fast(x)
    assert "on the engine" not in archdsl.explain(fast)


def test_a_debuggers_trace_function_is_put_back():
    fast, before = pair(lambda s, y: y)[0], sys.gettrace()
    sys.settrace(debugger := lambda *_: None)
    try:
        fast(torch.randn(2, 3, 5, 5).double())
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)
    assert is_planned(fast)


def test_a_signal_handler_that_interrupts_a_trace_runs(monkeypatch):
    class Trainer:
        def stop(self, *_):
            self.stopped = True

    trainer, fast = Trainer(), pair(lambda s, y: (signal.raise_signal(signal.SIGINT), y)[1])[0]
    monkeypatch.setitem(allowed.native(), id(signal.raise_signal), signal.raise_signal)
    before = signal.signal(signal.SIGINT, trainer.stop)
    try:
        fast(torch.randn(2, 3, 5, 5).double())
    finally:
        signal.signal(signal.SIGINT, before)
    assert trainer.stopped
    assert is_planned(fast)


def test_the_weights_are_freed_with_the_module_and_not_at_the_next_collection():
    for code in (lambda s, y: y), UNPLANNABLE["random.random"]:
        fast, _ = pair(code)
        fast(torch.randn(2, 3, 5, 5).double())
        weight = weakref.ref(fast.first[0].weight)
        gc.disable()
        try:
            del fast
            assert weight() is None
        finally:
            gc.enable()


def test_speed_up_changes_one_instance_which_copies_and_pickles():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    weights, x = list(model.parameters()), torch.randn(2, 3, 5, 5)
    assert archdsl.speed_up(archdsl.speed_up(model)) is model
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert "has not run" in archdsl.explain(model)
    assert "speed_up" in archdsl.explain(nn.Sequential())
    wanted = model(x)
    for twin in copy.copy(model), copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert isinstance(twin, nn.Sequential)
        assert torch.equal(twin(x), wanted)
        assert is_planned(twin)


@pytest.mark.parametrize("function", [archdsl.speed_up, archdsl.explain])
def test_something_that_is_no_module_is_refused(function):
    with pytest.raises(archdsl.ArchError, match="takes a torch module"):
        function(archdsl.load("lenet5"))


def test_an_abstract_class_that_has_not_been_asked_before_does_not_stop_the_plan():
    class Fresh(tuple):
        __slots__ = ()

    model = archdsl.speed_up(Net(lambda self, y: y * (2 if isinstance(self.pair, Iterable) else 3)))
    model.pair = Fresh()
    model(torch.randn(2, 3, 5, 5))
    assert is_planned(model), archdsl.explain(model)
