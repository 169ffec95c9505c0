"""Runs the engine's Triton kernels with no GPU: under the interpreter, or compiling them only.

Triton reads TRITON_INTERPRET when it is imported, so each way needs a process of its own.
"""

import os
import random
import re
import subprocess
import tempfile
from collections import namedtuple
from pathlib import Path

import pytest
import torch
from support.fences import fenced
from support.imitated_cuda import pretend_cuda

import archdsl
from archdsl.engine.kernels import choice, gpu


def choose(interprets):
    os.environ["TRITON_INTERPRET"] = interprets


def _pretend(patch, generation, processors):
    from archdsl.engine.kernels.gpu import launch, tiles

    pretend_cuda(patch)
    patch.setenv("ARCHDSL_TRITON", "1")
    for module in launch, tiles:
        patch.setattr(module, "card", lambda _: launch.Card(generation, processors))


def interpret(patch):
    """Every tensor lies against an unreadable page, and new memory is full of NaN.

    Returns a set that collects the names of the kernels that have run.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction

    from archdsl.engine.kernels.gpu import sums

    assert os.environ["TRITON_INTERPRET"] == "1"
    # Few programs, for speed, which each take several tiles.
    _pretend(patch, 8, 1)
    for name, size in {"_PARTS": 2, "_CHANNELS": 32, "_SLICES": 2, "_WEIGHTS": 4096}.items():
        patch.setattr(sums, name, tl.constexpr(size))
    torch.use_deterministic_algorithms(True)
    run, call = InterpretedFunction.run, InterpretedFunction.__call__
    names, called, rng = set(), set(), random.Random(0)

    def guarded(self, *args, **options):
        copies = {}

        def moved(arg):
            if isinstance(arg, tuple):
                return getattr(arg, "_make", tuple)(map(moved, arg))
            if not torch.is_tensor(arg):
                return arg
            memory = torch.empty(0, dtype=torch.uint8).set_(arg.untyped_storage())
            if memory.data_ptr() not in copies:
                copy = fenced(memory.shape, torch.uint8, rng.random() < 0.7).copy_(memory)
                copies[memory.data_ptr()] = memory, copy
            flat = copies[memory.data_ptr()][1].view(arg.dtype)
            return flat.as_strided(
                arg.shape, arg.stride(), flat.storage_offset() + arg.storage_offset()
            )

        if not options["warmup"]:
            names.add(self.fn.__name__)
            called.clear()
            run(self, *moved(args), **options)
            for memory, copy in copies.values():
                memory.copy_(copy)

    def quick_call(self, *args, **options):
        """Triton would patch its whole language again at each call."""
        if self.fn.__module__ in called:
            return self.rewrite()(*args, **options)
        called.add(self.fn.__module__)
        return call(self, *args, **options)

    patch.setattr(InterpretedFunction, "run", guarded)
    patch.setattr(InterpretedFunction, "__call__", quick_call)
    return names


def compile_only(patch, generation):
    """Launches compile their kernel, and run nothing. Returns a dict that collects the kernels."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    class Driver:
        get_current_device = staticmethod(lambda: generation)
        get_current_stream = staticmethod(lambda _: 0)
        get_current_target = staticmethod(lambda: GPUTarget("cuda", 10 * generation, 32))

    triton.runtime.driver.set_active(Driver())
    _pretend(patch, generation, 132)
    run, compiled = JITFunction.run, {}

    def compile_it(self, *args, **options):
        kernel = run(self, *args, **options | {"warmup": True})
        if not isinstance(kernel, triton.FutureKernel):
            compiled[kernel.hash] = kernel
        return kernel

    patch.setattr(JITFunction, "run", compile_it)
    patch.setattr(gpu, "_works", lambda _: True)
    patch.setattr(choice, "proved", lambda *_: True)
    return compiled


def resources(kernel):
    """The bytes of a compiled kernel's stack, where registers spill to, and of shared memory."""
    import triton

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name
        report = subprocess.check_output(command, text=True)
    return int(re.search(r"STACK:(\d+)", report)[1]), kernel.metadata.shared


def interpreted(proves, function, *args):
    """The function's result, and the kernels that ran. Unless it `proves`, they run unchecked."""
    with pytest.MonkeyPatch.context() as patch:
        names = interpret(patch)
        patch.setattr(choice, "_PROVED", {})
        if not proves:
            patch.setattr(choice, "proved", lambda *_: True)
        return function(*args), names


EVERY_KERNEL = """
block layer() { dense { bn -> relu -> conv(128, 1) -> bn -> relu -> conv(32, 3) } }
network Net {
  input 3x14x14
  stem: conv(64, 3) -> bn -> relu -> max_pool(3, stride = 2, padding = 1)
  stage body: 2 x layer
  head: bn -> relu
}
"""
Compiled = namedtuple("Compiled", "name stack shared constants")


def compiled(generation, name, dtype):
    """Each variant of a kernel that a training step of the network needs."""
    net = archdsl.parse(EVERY_KERNEL) if name == "every kernel" else archdsl.load(name)
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache:
        patch.setenv("TRITON_CACHE_DIR", cache)
        kernels = compile_only(patch, generation)
        with torch.autocast("cpu", dtype if dtype.itemsize == 2 else None, dtype.itemsize == 2):
            y = net.to_torch()(torch.randn(1, *net.input_shape))
        y.sum().backward()
        return [Compiled(k.name, *resources(k), str(k.src.constants)) for k in kernels.values()]


def kernel_names():
    texts = [path.read_text() for path in Path(gpu.__file__).parent.glob("*.py")]
    return set(re.findall(r"@kernel\ndef (\w+)", "".join(texts)))
