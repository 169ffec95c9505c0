"""Runs the engine's Triton kernels with no GPU: under the interpreter, or compiling them only.

Triton reads TRITON_INTERPRET when it is imported, so each way needs a process of its own.
"""

import os

from support.imitated_cuda import pretend_cuda


def _pretend(patch, generation, processors):
    from archdsl.engine.kernels.gpu import launch, tiles

    pretend_cuda(patch)
    patch.setenv("ARCHDSL_TRITON", "1")
    for module in launch, tiles:
        patch.setattr(module, "card", lambda _: launch.Card(generation, processors))


def interpret(patch):
    """A card with few multiprocessors, so that programs take several tiles each."""
    assert os.environ["TRITON_INTERPRET"] == "1"
    _pretend(patch, 8, 1)


def compile_only(patch, generation):
    """Launches compile their kernel, and run nothing. Returns a dict that collects the kernels."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction

    from archdsl.engine.kernels import choice, gpu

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
