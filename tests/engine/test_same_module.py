"""However it is used, the default module does what the plain one does."""

import copy
import io
import subprocess
import sys
import threading

import pytest
import torch
from support.engine_pair import (
    EVERY_PATTERN,
    PATHS,
    assert_same,
    build_pair,
    loss_of,
    random_spec,
    train_step,
)
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import archdsl

SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


def some(model, kind, every=3):
    return [module for module in model.modules() if isinstance(module, kind)][1::every]


def swap(model, kind, make, every=3):
    chosen = some(model, kind, every)
    for parent in list(model.modules()):
        for name, child in list(parent.named_children()):
            if any(child is module for module in chosen):
                setattr(parent, name, make(child))


scenario(train_step)


@scenario
def optimiser_steps(model, x):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    for _ in range(3):
        optimiser.zero_grad()
        train_step(model, x)
        optimiser.step()


@scenario
def accumulation_over_other_sizes(model, x):
    return train_step(model, x), train_step(model, x[:2].repeat(1, 1, 2, 1)[..., 1:])


@scenario
def one_image_channels_last(model, x):
    return train_step(model, x[:1].repeat(1, 1, 2, 2).contiguous(memory_format=torch.channels_last))


@scenario
def two_forwards_then_one_backward(model, x):
    (loss_of(model(x)) * loss_of(model(x + 1))).backward()


@scenario
def retained_graph(model, x):
    loss = loss_of(model(x))
    loss.backward(retain_graph=True)
    model(x * 2)
    loss.backward()


@scenario
def given_gradient_is_left_alone(model, x):
    out = model(x)
    out = out if isinstance(out, tuple) else (out,)
    grads = [torch.ones_like(y) for y in out]
    grads = [g.to(memory_format=torch.channels_last) if g.dim() == 4 else g for g in grads]
    torch.autograd.backward(out, grads)
    return grads, [y.view(-1) for y in out]


@scenario
def gradient_penalty(model, x):
    x = x.clone().requires_grad_()
    loss = loss_of(model(x))
    grads = torch.autograd.grad(loss, [x, *model.parameters()], create_graph=True)
    (loss + 0.01 * sum(grad.square().sum() for grad in grads)).backward()
    return grads, x.grad


@scenario
def gradients_have_the_layout_of_plain(model, x):
    x, sources = x.clone().requires_grad_(), list(model.parameters())
    grads = []
    for again in False, True:
        grads += torch.autograd.grad(loss_of(model(x)), [x, *sources], create_graph=again)
    penalty = sum(grad.square().sum() for grad in grads[-len(sources) - 1 :])
    grads += torch.autograd.grad(penalty, [x, *sources], materialize_grads=True)
    # Torch's own second derivative of a convolution gives its weight's gradient transposed.
    return grads, [grad.view(-1) for grad in grads[: -len(sources)]]


@scenario
def a_hooked_input_has_its_whole_gradient(model, x):
    kept = []

    def hook(module, inputs, out):
        inputs[0].retain_grad()
        kept.append(inputs[0])

    for conv in some(model, nn.Conv2d | nn.BatchNorm2d, 4):
        conv.register_forward_hook(hook)
    train_step(model, x)
    return [(y.grad, torch.tensor(y.stride())) for y in kept]


@scenario
def batched_gradients(model, x):
    x = x.clone().requires_grad_()
    weights = torch.tensor([1.0, -2.0], dtype=x.dtype)
    return torch.autograd.grad(loss_of(model(x)), x, weights, is_grads_batched=True)


@scenario
def some_parameters_frozen(model, x):
    for index, parameter in enumerate(model.parameters()):
        parameter.requires_grad_(index > 4 and index % 4 > 1)
    loss_of(model(x)).backward()


@scenario
def all_parameters_frozen(model, x):
    return train_step(model.requires_grad_(False), x)


@scenario
def evaluation(model, x):
    with torch.no_grad():
        measured = model(x)
    with torch.inference_mode():
        inferred = model(x), model.eval()(x)
    return measured, inferred, train_step(model, x)


@scenario
def statistics_and_biases_change_before_backward(model, x):
    first = loss_of(model.eval()(x))
    second = loss_of(model.train()(x + 1))
    for bn in some(model, nn.BatchNorm2d, 1):
        bn.bias.detach().add_(0.5)
    (first + second).backward()


@scenario
def some_norms_in_evaluation(model, x):
    for bn in some(model, nn.BatchNorm2d):
        bn.eval()
    return train_step(model, x)


@scenario
def unusual_norms(model, x):
    for bn in some(model, nn.BatchNorm2d, 4):
        bn.momentum = None
    for bn in some(model, nn.BatchNorm2d, 5):
        bn.track_running_stats = False
    bare = {"affine": False, "track_running_stats": False}
    swap(model, nn.BatchNorm2d, lambda bn: nn.BatchNorm2d(bn.num_features, **bare), every=7)
    return train_step(model, x), train_step(model, x)


@scenario
def synchronised_norms(model, x):
    return train_step(nn.SyncBatchNorm.convert_sync_batchnorm(model), x)


class Flattening(nn.Module):
    """Counts on the usual layout, and returns a tensor that its own backward needs."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x.view(len(x), -1).view(x.shape)).tanh()


@scenario
def swapped_modules(model, x):
    swap(model, nn.BatchNorm2d, lambda bn: nn.GroupNorm(1, bn.num_features).to(x.dtype), every=4)
    swap(model, (nn.Conv2d, nn.BatchNorm2d), Flattening)
    swap(model, nn.ReLU, lambda relu: nn.SiLU(), every=2)
    model.head = nn.Sequential(Flattening(model.head))
    return train_step(model, x)


@scenario
def reparametrised_convolutions(model, x):
    first, second, third = some(model, nn.Conv2d, 1)[:3]
    parametrizations.weight_norm(first)
    prune.l1_unstructured(second, "weight", 0.5)
    third.forward = lambda x: 2 * nn.Conv2d.forward(third, x)
    return train_step(model, x)


def keeping(kept):
    def hook(module, *tensors):
        kept.append(tensors)

    return hook


@scenario
def forward_hooks_keep_every_tensor(model, x):
    kept = []
    for module in model.modules():
        module.register_forward_hook(keeping(kept))
    return train_step(model, x), kept


@scenario
def hooks_on_a_few_modules(model, x):
    kept = []
    for module in some(model, nn.Module, 5):
        module.register_forward_hook(keeping(kept))
    for module in some(model, nn.Module, 7):
        module.register_forward_pre_hook(lambda module, inputs: (inputs[0] * 1.5, *inputs[1:]))
    for module in some(model, nn.Module, 6):
        module.register_full_backward_hook(keeping(kept))
    for module in some(model, nn.Module, 11):
        module.register_full_backward_pre_hook(lambda module, grads: (grads[0] * 2,))
    return train_step(model, x), kept


@scenario
def grad_cam_on_each_part(model, x):
    kept = []

    def hook(module, inputs, out):
        kept.append(out)
        out.register_hook(kept.append)

    for module in model.children():
        module.register_forward_hook(hook)
    return train_step(model, x), kept


@scenario
def global_hook(model, x):
    kept = []
    with nn.modules.module.register_module_forward_hook(keeping(kept)):
        return train_step(model, x), kept


@scenario
def checkpointing(model, x):
    for reentrant in False, True:
        y = x.clone().requires_grad_()
        loss_of(checkpoint(model, y, use_reentrant=reentrant)).backward()
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        return y.grad, train_step(model, x)


@scenario
def a_hook_is_removed_before_a_checkpoint_recomputes(model, x):
    with some(model, nn.Conv2d, 1)[0].register_forward_hook(lambda *_: None):
        loss = loss_of(checkpoint(model, x, use_reentrant=False))
    loss.backward()


@scenario
def functional_transforms(model, x):
    def loss(parameters, image):
        return loss_of(torch.func.functional_call(model, parameters, image[None]))

    parameters = dict(model.eval().named_parameters())
    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0))(parameters, x)
    scaled = {name: 2 * parameter for name, parameter in parameters.items()}
    loss_of(torch.func.functional_call(model.train(), scaled, x)).backward()
    return each


@scenario
def forward_mode(model, x):
    with forward_ad.dual_level():
        loss = loss_of(model(forward_ad.make_dual(x, torch.ones_like(x))))
        return tuple(forward_ad.unpack_dual(loss))


@scenario
def counted_operations(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops()


class HalvedConvolutions(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.conv2d else result


@scenario
def function_mode(model, x):
    with HalvedConvolutions():
        return train_step(model, x)


@scenario
def channels_last_parameters(model, x):
    return train_step(model.to(memory_format=torch.channels_last), x)


@scenario
def copies_and_pickles(model, x):
    buffer = io.BytesIO()
    train_step(model, x)
    torch.save(model, buffer)
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    vector = nn.utils.parameters_to_vector(model.parameters())
    return copy.deepcopy(model)(x), loaded(x), vector


NOT_WITH_DROPOUT = (functional_transforms,)  # vmap refuses random numbers.


def seeds(quick, slow):
    return [*quick, *(pytest.param(seed, marks=pytest.mark.slow) for seed in slow)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("use", SCENARIOS)
def test_every_pattern(use, path, monkeypatch):
    assert_same(*build_pair(EVERY_PATTERN, monkeypatch, path), use)


@pytest.mark.parametrize("seed", seeds(range(len(SCENARIOS)), range(len(SCENARIOS), 160)))
def test_random_specs(seed, monkeypatch):
    for offset, path in enumerate(PATHS):
        use = SCENARIOS[(seed + 7 * offset) % len(SCENARIOS)]
        with monkeypatch.context() as patch:
            fast, plain, x = build_pair(random_spec(seed), patch, path)
            assert_same(fast, plain, x, tolerance=1e-7)
            if use not in NOT_WITH_DROPOUT or "Dropout" not in str(plain):
                assert_same(fast, plain, x, use, tolerance=1e-7)


@pytest.mark.parametrize("path", PATHS)
def test_the_rewrites_are_made(path, monkeypatch):
    fast, _, x = build_pair(EVERY_PATTERN, monkeypatch, path)
    with torch.device("cpu"):
        fast(x)
    said = archdsl.explain(fast)
    for rewrite in ("bn → add → relu", "bn → relu → pool", "concat, into one buffer"):
        assert rewrite in said
    assert "failed its check" not in said


@pytest.mark.parametrize("path", ["generated kernels", "no llvmlite"])
def test_float32_is_as_close_to_float64_as_plain(path, monkeypatch):
    fast, plain, x = build_pair(EVERY_PATTERN, monkeypatch, path, torch.float32)
    exact = flat_gradient(copy.deepcopy(plain).double(), x.double())
    errors = [(flat_gradient(model, x) - exact).norm() for model in (fast, plain)]
    assert errors[0] < 5 * errors[1]


def flat_gradient(model, x, autocast=False):
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        out = model(x)
    assert out.dtype == (torch.bfloat16 if autocast else x.dtype)
    loss_of(out).backward()
    assert all(parameter.grad.dtype == x.dtype for parameter in model.parameters())
    return torch.cat([parameter.grad.view(-1) for parameter in model.parameters()])


def test_autocast_is_as_close_to_float64_as_plain():
    fast, plain, x = build_pair(EVERY_PATTERN, dtype=torch.float32, random_norms=False)
    x = torch.randn(16, *x.shape[1:])
    exact = flat_gradient(copy.deepcopy(plain).double(), x.double())
    errors = [(flat_gradient(model, x, True) - exact).norm() for model in (fast, plain)]
    assert errors[0] < 1.5 * errors[1] < 0.3 * exact.norm()
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), rtol=0.02, atol=0.02)
    with torch.autocast("cpu", torch.bfloat16):
        fast(x)
    assert "bn → relu → conv, reading the shared buffer" in archdsl.explain(fast)


def test_gradient_penalty_under_autocast():
    fast, plain, x = build_pair(EVERY_PATTERN, dtype=torch.float32, random_norms=False)
    with torch.autocast("cpu", torch.bfloat16):
        grads = [gradient_penalty(model, x)[1].view(-1) for model in (fast, plain)]
    assert torch.cosine_similarity(*grads, dim=0) > 0.9


def test_backward_under_autocast_keeps_the_precision_of_forward():
    def late_autocast(model, x):
        loss = model.down(model.grown(model.wide(model.stem(x)))).square().mean()
        with torch.autocast("cpu", torch.bfloat16):
            loss.backward()

    pair = build_pair(EVERY_PATTERN, dtype=torch.float32)
    assert_same(*pair, late_autocast, tolerance=2e-4)


@pytest.mark.parametrize("name", ["stem.conv1", "wide", "wide.0", "grown", "grown.1", "down"])
def test_a_hook_may_view_and_change_an_output(name):
    def hook(module, inputs, out):
        inputs[0].view(len(out), -1)
        out.view(len(out), -1).mul_(2)

    def use(model, x):
        with model.get_submodule(name).register_forward_hook(hook):
            result = train_step(model, x)
        return result, [len(module._forward_hooks) for module in model.modules()]

    assert_same(*build_pair(EVERY_PATTERN), use)


def test_part_of_a_stage_and_a_change_to_its_output():
    def use(model, x):
        out = model.grown[:2](model.wide(model.stem[:3](x)).mul_(2)).mul_(2)
        loss_of(out).backward()
        return out.view(-1)

    assert_same(*build_pair(EVERY_PATTERN), use)


@pytest.mark.parametrize("path", PATHS)
def test_dense_layers_with_and_without_a_norm_share_a_buffer(path, monkeypatch):
    layers = "stage a: 2 x dense { bn -> conv(5, 1) }\nstage b: 2 x dense { conv(4, 3) }"
    text = f"network N {{\ninput 3x5x4\n{layers}\nbn\n}}"
    assert_same(*build_pair(text, monkeypatch, path))


def test_a_frozen_dense_stage_gives_features_that_need_no_gradient():
    def use(model, x):
        model.requires_grad_(False).side.requires_grad_()
        return [y.requires_grad for y in model(x)]

    stage = "stage a: 2 x dense { bn -> conv(2, 1) }"
    text = f"network N {{\ninput 3x5x4\n{stage}\nside: bn -> conv(2, 1)\na\n"
    assert_same(*build_pair(text + "more: dense { conv(2, 1) } -> relu\noutput side, more\n}"), use)


def test_a_model_in_bfloat16():
    fast, plain, x = build_pair(EVERY_PATTERN, dtype=torch.bfloat16, random_norms=False)
    assert torch.cosine_similarity(*(flat_gradient(m, x).float() for m in (fast, plain)), 0) > 0.9


@pytest.mark.parametrize("shape", [(1, 3, 2, 2), (2, 4, 12, 12), (3, 12, 12), (2, 3, 1, 1)])
def test_bad_input_raises_what_plain_raises(shape):
    fast, plain, x = build_pair(EVERY_PATTERN)
    with pytest.raises((ValueError, RuntimeError)) as expected:
        plain(x.new_ones(shape))
    with pytest.raises(expected.type):
        fast(x.new_ones(shape))


def test_threads_do_not_share_memory():
    fast, plain, x = build_pair(EVERY_PATTERN)
    copies = [copy.deepcopy(fast) for _ in range(3)]
    threads = [
        threading.Thread(target=accumulation_over_other_sizes, args=(model, x)) for model in copies
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    accumulation_over_other_sizes(plain, x)
    for model in copies:
        assert_same(model, plain, x, lambda model, x: None)


def test_symbolic_trace_gives_the_plain_graph():
    fast, plain, _ = build_pair(EVERY_PATTERN)
    assert torch.fx.symbolic_trace(fast).code == torch.fx.symbolic_trace(plain).code


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_trace():
    assert_same(
        *build_pair(EVERY_PATTERN),
        lambda model, x: train_step(torch.jit.trace(model, x, check_trace=False), x[:2]),
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_jit_script():
    assert_same(*build_pair(EVERY_PATTERN), lambda model, x: train_step(torch.jit.script(model), x))


@pytest.mark.parametrize("backend", seeds(["aot_eager"], ["inductor"]))
def test_torch_compile(backend):
    fast, plain, x = build_pair(EVERY_PATTERN)
    fast.compile(fullgraph=True, backend=backend)
    assert_same(fast, plain, x)


def test_export_with_any_batch_size():
    fast, plain, x = build_pair(EVERY_PATTERN)
    sizes = ({0: torch.export.Dim("batch", min=2)},)
    exported = torch.export.export(fast.eval(), (x,), dynamic_shapes=sizes).module()
    torch.testing.assert_close(exported(x[:2]), plain.eval()(x[:2]))


def test_onnx_export():
    onnxruntime = pytest.importorskip("onnxruntime")
    fast, plain, x = build_pair(EVERY_PATTERN, dtype=torch.float32)
    program = torch.onnx.export(fast.eval(), (x,), verbose=False)
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    (out,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(out), plain.eval()(x), rtol=1e-4, atol=1e-4)


WORKER = """
import sys
import torch
from support.engine_pair import EVERY_PATTERN, assert_same, build_pair, train_step

rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=sys.argv[2], rank=rank, world_size=2)

def in_parallel(model, x):
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    with parallel.no_sync():
        train_step(parallel, x + rank)
    return train_step(parallel, x * (1 + rank)), train_step(parallel, x - rank)

assert_same(*build_pair(EVERY_PATTERN), in_parallel)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
"""


def test_distributed_data_parallel(tmp_path, monkeypatch, request):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("PYTHONPATH", str(request.config.rootpath / "tests"))
    command = sys.executable, "-c", WORKER
    store = (tmp_path / "store").as_uri()
    workers = [subprocess.Popen([*command, rank, store]) for rank in "01"]
    try:
        assert [worker.wait(timeout=180) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
