"""Turns LLVM text into a function that Python can call, and that runs on torch's own threads."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch

from archdsl import private_torch

_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
_COMPILING = threading.Lock()
_ENGINES: list[object] = []
"""Each owns the machine code of one function."""


class Machine(NamedTuple):
    llvm: Any
    processor: str
    features: str
    lanes: int
    """The float32 values in a vector register."""


@cache
def machine() -> Machine | None:
    """None without llvmlite, or if torch's threads are not OpenMP's."""
    try:
        from llvmlite import binding as llvm

        library = ctypes.CDLL(private_torch.LIBRARY)
        for name in _OPENMP:
            llvm.add_symbol(name, ctypes.cast(getattr(library, name), ctypes.c_void_p).value)
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        llvm.check_jit_execution()
        processor, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features()
    except (ImportError, OSError, AttributeError, RuntimeError):
        return None
    # As wide as torch's own kernels, so that ATEN_CPU_CAPABILITY limits both.
    lanes = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
    if lanes < 16:
        features.update({name: False for name in features if name.startswith(("avx512", "avx10"))})
    return Machine(llvm, processor, features.flatten(), lanes)


def compiled(text: str) -> Callable[[bytes], int]:
    """The function `@run` of the text. It takes a pointer to its packed arguments."""
    host = machine()
    assert host
    llvm = host.llvm
    with _COMPILING:
        target = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
            cpu=host.processor, features=host.features, opt=2, jit=True
        )
        module = llvm.parse_assembly(text)
        module.triple, module.data_layout = target.triple, str(target.target_data)
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = False
        builder = llvm.create_pass_builder(target, options)
        builder.getModulePassManager().run(module, builder)
        engine = llvm.create_mcjit_compiler(module, target)
        engine.finalize_object()
        _ENGINES.append(engine)
        address = engine.get_function_address("run")
    return ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(address)
