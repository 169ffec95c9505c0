"""Times archdsl's modules beside their peers, in training and inference.

    python benchmarks/speed.py
    python benchmarks/speed.py --contenders all --device cuda --precision fp32 bf16
    python benchmarks/speed.py --networks resnet50 my.arch --modes inference --batch 4 --size 320

The tables go to standard output and progress to standard error. docs/speed.md gives the method.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import contenders
import machine
import networks
import tables
import torch
from measure import measure

_QUICK = [name for name in contenders.NAMES if name not in (*contenders.COMPILED, "plain")]


def _arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--networks", nargs="+", default=list(networks.GROUPS), help="suite, untuned or specs")
    add("--modes", nargs="+", choices=["training", "inference"], default=["training", "inference"])
    add(
        "--contenders",
        nargs="+",
        choices=[*contenders.NAMES, "all"],
        default=_QUICK,
        help="by default all but compile, which takes minutes a network, and plain",
    )
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--precision", nargs="+", choices=["fp32", "bf16"], default=["fp32"])
    add("--batch", nargs="+", type=int, help="batch sizes in place of each network's own")
    add("--size", type=int, help="an image side in place of each network's own")
    add("--threads", type=int, default=torch.get_num_threads())
    add("--rounds", type=int, default=3, help="the fewest rounds of a case")
    add("--seconds", type=float, default=2, help="add rounds until a case has run this long")
    add("--budget", type=float, default=float("inf"), help="start no case after so many seconds")
    add("--cpu-time", action="store_true", help="for a busy machine: CPU time on one thread")
    add("--no-memory", action="store_true", help="do not profile memory on a CPU")
    add("--no-autotune", action="store_true", help="leave cudnn.benchmark off, for everyone")
    add("--json", type=Path, help="also write every measurement here, after each case")
    return parser.parse_args()


def _cases(options):
    for precision in options.precision:
        for group, network in networks.select(options.networks):
            network = replace(network, size=options.size or network.size)
            for training in (mode == "training" for mode in options.modes):
                usual = [network.training_batch] if training else network.inference_batches
                for batch in options.batch or usual:
                    yield group, network, training, batch, precision


def _machine(options):
    if options.device == "cuda":
        tuning = f"cuDNN autotuning {'off' if options.no_autotune else 'on'}"
        return machine.describe(tuning, accelerator=torch.cuda.get_device_name())
    threads = "CPU time of one thread" if options.cpu_time else f"{options.threads} threads"
    return machine.describe(torch.backends.cpu.get_cpu_capability(), threads)


def main(options):
    torch.set_num_threads(1 if options.cpu_time else options.threads)
    torch.backends.cudnn.benchmark = not options.no_autotune
    names = contenders.NAMES if "all" in options.contenders else options.contenders
    clock = time.process_time if options.cpu_time else time.perf_counter
    run = {"machine": _machine(options), "cases": [], "skipped": []}
    started = time.perf_counter()
    for group, network, training, batch, precision in _cases(options):
        title = f"{network.name} {'training' if training else 'inference'} {batch} {precision}"
        if time.perf_counter() - started > options.budget:
            run["skipped"].append(title)
            continue
        case = contenders.Case(network, training, batch, options.device, precision)
        results = measure(
            case, names, options.rounds, options.seconds, clock, not options.no_memory
        )
        run["cases"].append(
            {
                "network": network.name,
                "group": group,
                "published_stock": network.stock is not None,
                "training": training,
                "precision": precision,
                "input": list(case.x.shape),
                "results": results,
            }
        )
        times = ", ".join(f"{name} {result['ms']:.1f}" for name, result in results.items())
        print(f"[{time.perf_counter() - started:4.0f} s] {title}: {times}", file=sys.stderr)
        if options.json:
            options.json.write_text(json.dumps(run, indent=1))
    print(tables.report(run))


if __name__ == "__main__":
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would log every start and stop.
    # Unless one is named, an empty cache: the wait for torch.compile is the one users meet first.
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", cache)
        main(_arguments())
