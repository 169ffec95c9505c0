"""Times the contenders of one case in turns, and measures their memory."""

import gc
import statistics
import sys
import time
from itertools import accumulate

import torch
from contenders import Unavailable, prepare
from torch.profiler import ProfilerActivity, profile, record_function

_CUDA_WARM_UP = 6  # Past cuDNN's choice of kernels and the recording of CUDA graphs.
_MOST_ROUNDS = 100
_MIB = 2**20


def _timed(step, case, clock):
    started = clock()
    step()
    if case.device == "cuda":
        torch.cuda.synchronize()
    return clock() - started


def _profiled_on_cpu(step, case):
    """The first step's seconds, and MiB held at its backward pass and at most over two steps.

    Both count every live allocation since before the first step, so memory that a module keeps
    outside autograd, or from one step to the next, is not missed.
    """

    def mark():
        with record_function("backward starts"):
            pass

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        seconds = _timed(lambda: step(mark), case, time.perf_counter)
        step()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    turn = next(event.start_ns() for event in events if event.name() == "backward starts")
    changes = [event for event in events if event.name() == "[memory]"]
    saved = sum(event.nbytes() for event in changes if event.start_ns() < turn)
    peak = max(accumulate(event.nbytes() for event in changes))
    return seconds, {"saved_mib": saved / _MIB, "peak_mib": peak / _MIB}


def _warm_up_on_cuda(step, case):
    """The seconds until the steady state, and MiB held at the first backward pass and at most.

    The peak is reserved memory, because a CUDA graph's pool does not count as allocated.
    """
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    memory = {}

    def mark():
        memory["saved_mib"] = (torch.cuda.memory_allocated() - allocated) / _MIB

    steps = [(lambda: step(mark)) if case.training else step] + [step] * (_CUDA_WARM_UP - 1)
    seconds = sum(_timed(each, case, time.perf_counter) for each in steps)
    return seconds, memory | {"peak_mib": (torch.cuda.max_memory_reserved() - reserved) / _MIB}


def _error(contender):
    """The largest difference from the model's own output, relative to its largest value."""
    got, wanted = (
        y[0] if isinstance(y, tuple) else y for y in (contender.step(), contender.reference())
    )
    return float((got - wanted).abs().max() / wanted.abs().max())


def _start(name, case, with_memory):
    contender = prepare(name, case)
    if case.device == "cuda":
        seconds, result = _warm_up_on_cuda(contender.step, case)
    elif not (case.training and with_memory):
        seconds, result = _timed(contender.step, case, time.perf_counter), {}
    elif name == "compile":  # The profiler would slow the compiler down.
        seconds = _timed(contender.step, case, time.perf_counter)
        result = _profiled_on_cpu(contender.step, case)[1]
    else:
        seconds, result = _profiled_on_cpu(contender.step, case)
    if contender.reference:
        result["error"] = _error(contender)
    return contender.step, result | {"first_s": contender.preparation + seconds, "steps_ms": []}


def measure(case, names, rounds, seconds, clock, with_memory):
    """For each contender its median step, the time to its first result, and its memory.

    There are at least `rounds` rounds, and more until they have taken `seconds`.
    """
    torch.compiler.reset()
    gc.collect()  # Whatever the last case's modules kept goes with them.
    steps, results = {}, {}
    for name in names:
        try:
            steps[name], results[name] = _start(name, case, with_memory)
        except Unavailable:
            pass
        except Exception as error:
            if name == "ours":
                raise
            print(f"{case.network.name}: {name} left out: {error!r:.300}", file=sys.stderr)
    order, started = list(steps), time.perf_counter()
    gc.collect()
    for done in range(max(rounds, _MOST_ROUNDS)):
        if done >= rounds and time.perf_counter() - started > seconds:
            break
        for name in order:
            taken = _timed(steps[name], case, clock)
            if taken < 0.2:  # A short step would mostly show what the last contender left in cache.
                taken = _timed(steps[name], case, clock)
            results[name]["steps_ms"].append(taken * 1000)
        order = order[1:] + order[:1]
    for result in results.values():
        result["ms"] = statistics.median(result["steps_ms"])
    return results
