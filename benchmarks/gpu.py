"""Runs the CUDA tests and times training on a GPU, for those who have a card for ten minutes.

    ARCHDSL_TRITON=1 python benchmarks/gpu.py
    python benchmarks/gpu.py --no-tests --rows resnet50:256:bf16 --contenders ours --profile

Each contender of each row has a process of its own. Those of a few rows compile side by side, and
then take turns on the quiet card. The most telling rows come first.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import contenders
import machine
import networks
import tables
import torch
from torch.profiler import ProfilerActivity, profile

ROWS = [
    "densenet_bc100_k12:256:bf16",
    "densenet121:64:bf16",
    "pyramidnet_a270:128:bf16",
    "resnet50:256:bf16",
    "resnet50:16:bf16",
    "densenet_bc100_k12:64:fp32",
    "resnet50:64:fp32",
    "mobilenet_v2:128:bf16",
    "vit_b_16:64:bf16",
    "resnet56:64:bf16",
]
_PEERS = ["channels_last", "reduce_overhead", "compile", "stock"]
_TESTS = ["tests/cuda", "tests/engine/test_optimize.py", "tests/test_private_torch.py"]
_WARM_UP, _ROUNDS, _STEPS_IN_A_ROUND = 5, 5, 3
_SECONDS_FOR_A_TURN, _CORES_FOR_A_ROW = 2.5, 3
_MIB = 2**20


def _arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--rows", nargs="+", default=ROWS, metavar="NETWORK:BATCH:PRECISION")
    add("--contenders", nargs="+", choices=contenders.NAMES, default=["ours", *_PEERS])
    add("--budget", type=float, default=570, help="seconds; what is not ready by then is left out")
    add("--no-tests", action="store_true")
    add("--autotune", action="store_true", help="turn cudnn.benchmark on, in the tests too")
    add("--profile", action="store_true", help="put the time of each kernel in the JSON")
    add("--device", default="cuda", help="cpu rehearses the script")
    add("--json", type=Path, help="also write every measurement here, after each turn")
    return parser.parse_args()


def _seconds(step, times):
    started = time.perf_counter()
    for _ in range(times):
        step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def _first_step(step):
    """Its seconds. The other processes may have filled the card for a moment."""
    started = time.perf_counter()
    while True:
        with suppress(torch.OutOfMemoryError):
            _seconds(step, 1)
            return time.perf_counter() - started
        torch.cuda.empty_cache()
        time.sleep(2)


def _kernels(step):
    """For each kernel, its milliseconds and launches in one step."""
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        _seconds(step, 1)
    spent, launches = Counter(), Counter()
    for event in trace.profiler.kineto_results.events():
        if event.device_type() == torch.autograd.DeviceType.CUDA:
            spent[event.name()] += event.duration_ns() / 1e6
            launches[event.name()] += 1
    return [(name, ms, launches[name]) for name, ms in spent.most_common()]


def _contend(row, name, options, pipe):
    """Takes the first step, says so, and is timed when its turn comes."""
    spec, batch, precision = row.split(":")
    [(group, network)] = networks.select([spec])
    torch.backends.cudnn.benchmark = options.autotune
    case = contenders.Case(network, True, int(batch), options.device, precision)
    try:
        contender = contenders.prepare(name, case)
    except contenders.Unavailable:
        return
    result = {"first_s": contender.preparation + _first_step(contender.step)}
    torch.cuda.empty_cache()
    pipe.send(True)
    pipe.recv()
    result["first_s"] += _seconds(contender.step, _WARM_UP)
    rounds = [_seconds(contender.step, _STEPS_IN_A_ROUND) for _ in range(_ROUNDS)]
    result["steps_ms"] = [1000 * seconds / _STEPS_IN_A_ROUND for seconds in rounds]
    result["ms"] = statistics.median(result["steps_ms"])
    # Reserved memory, because a CUDA graph's pool does not count as allocated.
    result["peak_mib"] = torch.cuda.max_memory_reserved() / _MIB
    if options.profile:
        result["kernels"] = _kernels(contender.step)
    facts = {
        "network": network.name,
        "group": group,
        "published_stock": network.stock is not None,
        "training": True,
        "precision": precision,
        "input": list(case.x.shape),
    }
    card = torch.cuda.get_device_name() if options.device == "cuda" else None
    pipe.send((card, facts, result))


def _receive(pipe, until):
    """The next message, or None if the process has failed or is late."""
    try:
        return pipe.recv() if pipe.poll(max(until - time.monotonic(), 0)) else None
    except (EOFError, ConnectionError):
        return None


def _run_tests(seconds, autotune):
    command = [sys.executable, "-m", "pytest", "-q", "-o", "addopts=", "--import-mode=importlib"]
    command += ["-m", "cuda", "-n", str(min(os.cpu_count(), 12)), *_TESTS]
    root, env = Path(__file__).parent.parent, os.environ | {"CUDNN_BENCHMARK": str(int(autotune))}
    try:
        done = subprocess.run(command, cwd=root, env=env, stdout=sys.stderr, timeout=seconds)
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0


def _wave(context, rows, options, end):
    """Yields (row, contender, answer). There is no answer from one that failed or was late."""
    workers = {}
    if time.monotonic() > end - _SECONDS_FOR_A_TURN * len(rows) * len(options.contenders):
        yield from ((row, name, None) for row in rows for name in options.contenders)
        return
    for row in rows:
        for name in options.contenders:
            pipe, other_end = context.Pipe()
            process = context.Process(target=_contend, args=(row, name, options, other_end))
            process.start()
            other_end.close()
            workers[row, name] = process, pipe
    ready_by = end - _SECONDS_FOR_A_TURN * len(workers)
    for process, pipe in workers.values():
        if not _receive(pipe, ready_by):
            process.kill()
            process.join()
    # These hold their memory from the first step on, so they leave first.
    for row, name in sorted(workers, key=lambda key: key[1] != "reduce_overhead"):
        (process, pipe), answer = workers[row, name], None
        if process.is_alive() and time.monotonic() < end:
            pipe.send(True)
            answer = _receive(pipe, end)
        process.kill()
        process.join()
        yield row, name, answer


def main(options):
    started = time.monotonic()
    end = started + options.budget
    if options.device == "cuda" and not torch.cuda.device_count():
        return "There is no CUDA device."
    passed = options.no_tests or _run_tests(options.budget, options.autotune)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["contenders", "torchvision", "archdsl.engine"])
    tuning = f"cuDNN autotuning {'on' if options.autotune else 'off'}"
    cases, run = {}, {"machine": "", "cases": [], "skipped": []}
    size = max(1, os.cpu_count() // _CORES_FOR_A_ROW)
    for first in range(0, len(options.rows), size):
        for row, name, answer in _wave(context, options.rows[first : first + size], options, end):
            if answer is None:
                run["skipped"].append(f"{row} {name}")
                continue
            card, facts, result = answer
            cases.setdefault(row, facts | {"results": {}})["results"][name] = result
            run["machine"] = machine.describe(tuning, accelerator=card)
            run["cases"] = [cases[row] for row in options.rows if row in cases]
            seconds = time.monotonic() - started
            print(f"[{seconds:4.0f} s] {row} {name}: {result['ms']:.2f} ms", file=sys.stderr)
            if options.json:
                options.json.write_text(json.dumps(run, indent=1))
    print(tables.report(run))
    return 0 if passed else "The CUDA tests did not pass."


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")
    # Unless they are named, empty caches: the wait is the one that users meet first.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        for variable in "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
            os.environ.setdefault(variable, cache)
        sys.exit(main(_arguments()))
