"""The Triton kernels with no GPU: their values under the interpreter, and their machine code."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec

import pytest
import torch
from support import imitated_triton, triton_cases, triton_kernels
from support.imitated_cuda import pretend_cuda

import archdsl
from archdsl.engine.kernels import gpu

pytestmark = pytest.mark.skipif(find_spec("triton") is None, reason="needs Triton")
SHARED_BYTES = 99 * 1024
"""The most that every card from Ampere on has for a program."""


def _process(interpret):
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, imitated_triton.choose, (interpret,)) as pool:
        yield lambda *call: pool.submit(*call).result()


@pytest.fixture(scope="module")
def interpreter():
    yield from _process("1")


@pytest.fixture(scope="module")
def compiler():
    yield from _process("0")


@pytest.fixture
def interpreted(interpreter):
    """Gives the function's result, and the kernels that it ran."""
    return lambda *call, proves=False: interpreter(imitated_triton.interpreted, proves, *call)


def seeds(quick, every):
    return [*range(quick), *[pytest.param(n, marks=pytest.mark.slow) for n in range(quick, every)]]


# The interpreter's bfloat16 products are wrong, so float16 stands for both.
@pytest.mark.parametrize("seed", seeds(8, 100))
def test_the_norm_equals_its_reference_form(interpreted, seed):
    dtype = torch.float16 if seed // 4 % 2 else torch.float32
    _, ran = interpreted(triton_kernels.norm, seed, "cpu", dtype)
    assert ran == {"measure", "_summarise", "normalise", "gather", "_conclude", "spread"}


@pytest.mark.parametrize("seed", seeds(14, 140))
def test_a_fused_unit_equals_its_reference_form(interpreted, seed):
    dtype = torch.float16 if seed // 7 % 2 else torch.float32
    _, ran = interpreted(triton_kernels.unit, seed, "cpu", dtype)
    assert ran >= {"forward", "backward"} or ran >= {"forward_3x3", "backward"} or "pool" in ran


def test_small_corrections_are_kept(interpreted):
    interpreted(triton_kernels.small_corrections_are_kept, "cpu", torch.float16)


@pytest.mark.parametrize("name", ["densenet", "pyramidnet", "resnet"])
def test_a_training_step_equals_plain(interpreted, name):
    said, ran = interpreted(triton_cases.check, name, "cpu", torch.float32)
    assert "fused in Triton" in said
    assert ran >= {"forward_3x3", "backward", "_copy"}


@pytest.mark.parametrize("step", triton_cases.OTHER_STEPS)
def test_other_ways_to_train(interpreted, step):
    interpreted(triton_cases.check, "oddities", "cpu", torch.float32, step)


def test_a_nan_gets_through(interpreted):
    interpreted(triton_cases.check_nan, "oddities", "cpu", torch.float32)


@pytest.mark.parametrize("faulty", [False, True])
def test_only_kernels_that_pass_their_check_run(interpreted, faulty):
    said, _ = interpreted(triton_cases.check_with_a_fault, faulty, proves=True)
    assert ("failed its check" in said, "fused in Triton" in said) == (faulty, not faulty)


def test_without_a_working_triton_the_reference_forms_run(monkeypatch):
    def no_compiler(_):
        raise RuntimeError("Failed to find C compiler")

    pretend_cuda(monkeypatch)
    monkeypatch.setenv("ARCHDSL_TRITON", "1")
    monkeypatch.setattr("archdsl.engine.kernels.gpu.launch.try_out", no_compiler)
    monkeypatch.setattr(gpu, "_works", gpu._works.__wrapped__)
    fast, plain, _, x = triton_cases.build("densenet", "cpu")
    fast.load_state_dict(plain.state_dict())
    torch.testing.assert_close(fast(x), plain(x))
    assert "one buffer" in archdsl.explain(fast)
    assert "Triton" not in archdsl.explain(fast)


def assert_fit(kernels):
    assert not [each for each in kernels if each.stack or each.shared > SHARED_BYTES]


@pytest.mark.parametrize("generation", [8, 9])
def test_every_kernel_compiles_with_no_spills(compiler, generation):
    kernels = compiler(imitated_triton.compiled, generation, "every kernel", torch.bfloat16)
    assert {each.name for each in kernels} == imitated_triton.kernel_names() - {"_one"}
    assert_fit(kernels)


@pytest.mark.slow
@pytest.mark.parametrize("generation", [8, 9])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    "name", ["densenet_bc100_k12", "densenet121", "pyramidnet_a48", "resnet50", "mobilenet_v2"]
)
def test_no_variant_that_a_shipped_network_needs_spills(compiler, name, dtype, generation):
    assert_fit(compiler(imitated_triton.compiled, generation, name, dtype))
