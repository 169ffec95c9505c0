import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support.inference import assert_same, with_statistics
from torch import nn
from torch.nn.utils import parametrizations, prune

import archdsl
from archdsl.diagnostics import ArchError
from archdsl.engine.plan import Plan

NET = archdsl.parse("""
    network Small {
      input 3x12x12
      stem: conv(10, 3) -> bn -> relu
      body: basic(14, stride = 2, shortcut = A) -> dropout(0.5)
      stage grown: 2 x dense { bn -> relu -> conv(6, 1) }
      head: global_avg_pool -> flatten -> linear(5)
    }
""")


@pytest.fixture
def model():
    return with_statistics(NET.to_torch(plain=True))


@pytest.fixture
def x():
    return torch.randn(3, 3, 12, 12)


@pytest.fixture
def runs(monkeypatch):
    """Grows by one whenever a plan, and not the model, answers a call."""
    calls, call = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda *a: calls.append(1) or call(*a))
    return calls


class Written(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.conv, self.code = nn.Conv2d(3, 3, 1), forward

    def forward(self, x):
        return self.code(self, x)


def test_a_training_model_is_left_as_it_was_and_its_copy_evaluates(model, x, runs):
    wanted, state = model(x), copy.deepcopy(model.state_dict())
    fast = archdsl.optimize(model.train()).train()
    assert_same(fast(x), wanted)
    assert runs and not fast.training
    assert all(m.training for m in model.modules())
    assert all(p.requires_grad for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    nn.init.zeros_(model.stem.conv1.weight)
    assert_same(fast(x), wanted)


def test_any_batch_and_size_and_earlier_results_stay_intact(model):
    fast = archdsl.optimize(model)
    inputs = [torch.randn(1 + n % 3, 3, 1 + n, 41 - n) for n in range(40)]
    assert_same([fast(x) for x in inputs], [model(x) for x in inputs])
    assert fast(torch.zeros(0, 3, 8, 8)).shape == (0, 5)


@pytest.mark.parametrize(
    "bad", [torch.zeros(1, 4, 8, 8), torch.zeros(3, 8, 8), torch.zeros(1, 3, 8, 8).double()]
)
def test_a_wrong_input_gets_the_models_own_error(model, bad):
    with pytest.raises((RuntimeError, ValueError)) as wanted:
        model(bad)
    with pytest.raises(wanted.type) as got:
        archdsl.optimize(model)(bad)
    assert str(got.value) == str(wanted.value)


def test_something_that_is_no_module_is_refused():
    with pytest.raises(ArchError, match="to_torch"):
        archdsl.optimize(NET)


def test_copies_pickles_and_conversions_after_use(model, x, runs):
    fast = archdsl.optimize(model)
    fast(x)
    for twin in copy.deepcopy(fast), pickle.loads(pickle.dumps(fast)), archdsl.optimize(fast):
        assert_same(twin(x), model(x))
    assert_same(fast.double()(x.double()), model.double()(x.double()))
    assert len(runs) == 5
    assert fast.to("meta")(x.double().to("meta")).shape == (3, 5)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}),
        lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
        lambda m: setattr(m.stem, "relu1", nn.Tanh()),
        lambda m: m.stem.append(nn.Tanh()),
        lambda m: m.stem.bn1.train(),
        lambda m: m.stem.register_forward_hook(lambda _, inputs, y: -y),
        lambda m: m.stem.conv1.register_forward_pre_hook(lambda _, inputs: -inputs[0]),
        lambda m: prune.l1_unstructured(m.stem.conv1, "weight", 0.5),
        lambda m: parametrizations.weight_norm(
            m.stem.conv1
        ).parametrizations.weight.original0.data.neg_(),
    ],
)
def test_changes_before_and_after_optimising_take_effect(model, x, change):
    early, unchanged = archdsl.optimize(model), model(x)
    early(x)
    change(early.model)
    change(model)
    assert not torch.allclose(model(x), unchanged, atol=1e-4)
    assert_same(early(x), model(x))
    assert_same(archdsl.optimize(model)(x), model.eval()(x))


def test_weights_loaded_in_inference_mode_take_effect(model, x):
    with torch.inference_mode():
        fast = pickle.loads(pickle.dumps(archdsl.optimize(model)))
        fast(x)
        state = {key: tensor * 2 for key, tensor in model.state_dict().items()}
        for each in fast.model, model:
            each.load_state_dict(state)
        assert_same(fast(x), model(x))


def test_a_hook_reports_to_its_owner(model, x):
    class Recorder:
        def record(self, module, inputs, output):
            self.seen = output

    recorder = Recorder()
    with model.stem.register_forward_hook(recorder.record):
        archdsl.optimize(model)(x)
    assert_same(recorder.seen, model.stem(x))


def test_derivatives_with_respect_to_the_input(model, x):
    fast, direction = archdsl.optimize(model), torch.randn_like(x)
    fast(x)
    assert_same(*(torch.func.jvp(m, (x,), (direction,)) for m in (fast, model)))
    assert_same(*(torch.vmap(m)(x[:, None]) for m in (fast, model)))
    x.requires_grad_()
    assert_same(*(torch.autograd.grad(m(x).square().sum(), x) for m in (fast, model)))


def test_a_head_trains_on_an_optimised_backbone(x, runs):
    with torch.inference_mode():
        fast = archdsl.optimize(NET.backbone("stem", "grown").to_torch())
        fast(x)
    head, features = nn.Linear(26 * 36, 1), fast(x)[1].view(3, -1)
    head(features).sum().backward()
    assert_same(head.weight.grad[0], features.sum(0))
    assert len(runs) == 2


@pytest.mark.parametrize("name", ["resnet20", "mobilenet_v2", "densenet_bc100_k12", "vgg11"])
def test_nan_comes_out_where_the_model_gives_it(name, runs):
    model = archdsl.load(name, input=(3, 32, 32)).backbone().to_torch(plain=True).eval()
    x = torch.randn(3, 3, 32, 32)
    x[0, 0, 3, 3] = x[1] = torch.nan
    for got, wanted in zip(archdsl.optimize(model)(x), model(x), strict=True):
        assert wanted[1].isnan().all()
        assert torch.equal(got.isnan(), wanted.isnan())
    assert runs


def test_autocast_gives_its_type_and_leaves_float32_alone(model, x, runs):
    fast = archdsl.optimize(model)
    with torch.autocast("cpu"):
        assert_same(fast(x), model(x), 0.03)
    assert_same(fast(x), model(x))
    assert_same(fast.half()(x.half()), model.half()(x.half()), 0.01)
    assert len(runs) == 3


def test_plans_for_several_sizes_share_the_weights_that_they_convert(model, monkeypatch):
    plans, call = [], Plan.run
    monkeypatch.setattr(Plan, "run", lambda plan, *a: plans.append(plan) or call(plan, *a))
    fast = archdsl.optimize(model)
    with torch.autocast("cpu", torch.bfloat16):
        fast(torch.randn(2, 3, 12, 12)), fast(torch.randn(2, 3, 16, 16))
    first, second = ({id(x) for x in p.tensors if x.dtype is torch.bfloat16} for p in plans[-2:])
    assert plans[-1] is not plans[-2] and first and first == second


def test_an_optional_second_input():
    model = archdsl.load("capsnet_decoder", input=(1, 18, 18)).to_torch().eval()
    fast, x, label = archdsl.optimize(model), torch.randn(2, 1, 18, 18), torch.tensor([3, 7])
    assert_same(fast(x), model(x))
    assert_same(fast(x, label), model(x, label))
    assert_same(fast(label=label, x=x), model(x, label))


def test_threads_calling_at_once(model, runs):
    fast, inputs = archdsl.optimize(model), [torch.randn(1 + n % 4, 3, 9, 9) for n in range(48)]
    with ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(fast, inputs)), [model(x) for x in inputs])
    assert len(runs) == 48


def test_compile_and_export_see_the_model(model, x):
    fast = archdsl.optimize(model)
    fast(x)
    assert_same(torch.compile(fast, backend="eager", fullgraph=True)(x), model(x))
    assert_same(torch.export.export(fast, (x,)).module()(x), model(x))
    torch.save(fast, io.BytesIO())


def _aliased_add(self, x):
    y = kept = self.conv(x)
    y += x
    return {"kept": kept, "rest": [y.view(y.size(0), -1)]}


def _unused_result(self, x):
    y = self.conv(x)
    before = y * y
    F.dropout(y, training=False).relu_()
    y.clamp_(max=0.5)
    return y + before


@pytest.mark.parametrize("code", [_aliased_add, _unused_result])
def test_writes_in_place_are_seen_by_later_reads(code, x, runs):
    model = Written(code).eval()
    assert_same(archdsl.optimize(model)(x), model(x))
    assert runs


def _write_through_a_view(self, x):
    y = self.conv(x)
    y[:, :1].relu_()
    return y


def _remember(self, x):
    self.last = self.conv(x)
    return self.last


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (lambda self, x: self.conv(x) if x.sum() > 0 else x, "reads the values"),
        (lambda self, x: self.conv(x).as_strided((9,), (1,)), "as_strided"),
        (_write_through_a_view, "another view"),
        (torch.autocast("cpu")(lambda self, x: self.conv(x)), "has a `with`"),
        (_remember, "sets the attribute `last`"),
    ],
)
def test_code_that_cannot_be_rewritten_runs_as_it_is_and_says_so(code, reason, x):
    model = Written(code).eval()
    fast = archdsl.optimize(model)
    fast(x)
    assert reason in archdsl.explain(fast)
    assert_same(*((torch.manual_seed(1), m(x))[1] for m in (fast, model)))


@pytest.mark.cuda
@pytest.mark.parametrize("precision", [None, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["resnet50", "densenet_bc100_k12", "pyramidnet_a48", "capsnet"])
def test_on_cuda_before_and_after_replay_begins(name, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    net = archdsl.load(name)
    model = with_statistics(net.to_torch(plain=True))
    fast = archdsl.optimize(model).cuda()
    inputs = [torch.randn(3, *net.input_shape, device="cuda") for _ in range(7)]
    with torch.no_grad(), torch.autocast("cuda", precision, enabled=precision is not None):
        wanted = [model.cuda()(x) for x in inputs]
        assert_same([fast(x) for x in inputs], wanted, 0.06 if precision else 1e-4)
