"""Times what a user waits for between edits, and how that grows with the network.

    python benchmarks/edit_loop.py
    python benchmarks/edit_loop.py --parts commands count --rounds 9

It prints Markdown tables. docs/speed.md gives the method.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import machine
from tables import number, table

_ARCHDSL = str(Path(sysconfig.get_path("scripts")) / "archdsl")
_TORCHINFO = """
import torchinfo, torchvision
print(torchinfo.summary(torchvision.models.resnet50(), (1, 3, 224, 224), verbose=0))
"""
# Laid out by the Graphviz that pygraphviz bundles, so that `dot` need not be installed.
_TORCHVIEW = """
import pygraphviz, torchview, torchvision
view = torchview.draw_graph(torchvision.models.resnet50(), input_size=(1, 3, 224, 224))
pygraphviz.AGraph(string=view.visual_graph.source).draw("peer.svg", prog="dot")
"""
_COMMANDS = {
    "check": ("check", "torchinfo"),
    "summary": ("summary", "torchinfo"),
    "compile": ("compile -o net.py", "torchinfo"),
    "draw": ("draw -o net.svg", "torchview"),
}
# For each spec, its depth with about 60 blocks and with ten times as many.
_DEPTHS = {
    "resnet56": (122, 1202),
    "pyramidnet_a48": (122, 1202),
    "densenet_bc100_k12": (124, 1204),
}
_GROWING = [
    *(command for command, _ in _COMMANDS.values()),
    "compile -o net.json",
    "draw --expand -o net.svg",
]


def _process(command):
    """The seconds and peak MiB of one whole process."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.perf_counter()
        child = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - started
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"failed: {' '.join(command)}")
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def _in_turns(runs, rounds):
    """The median of each figure that each run gives. A first, untimed round fills the caches."""
    taken = [{key: run() for key, run in runs.items()} for _ in range(rounds + 1)][1:]
    return {key: [*map(median, zip(*(each[key] for each in taken), strict=True))] for key in runs}


def _ours(command, spec, *options):
    name, *rest = command.split()
    return partial(_process, [_ARCHDSL, name, spec, *rest, *options])


def commands(rounds):
    runs = {name: _ours(command, "resnet50") for name, (command, _) in _COMMANDS.items()}
    for peer, script in ("torchinfo", _TORCHINFO), ("torchview", _TORCHVIEW):
        runs[peer] = partial(_process, [sys.executable, "-c", script])
    results, rows = _in_turns(runs, rounds), []
    for name, (_, peer) in _COMMANDS.items():
        (seconds, mib), (peer_seconds, peer_mib) = results[name], results[peer]
        ours = f"`{name}`", number(1000 * seconds), number(mib)
        theirs = peer, number(1000 * peer_seconds), number(peer_mib)
        rows.append([*ours, *theirs, f"{peer_seconds / seconds:.1f}×"])
    header = ["Command", "ms", "MiB", "Peer", "ms", "MiB", "Speed-up"]
    return "Whole process, ResNet-50", table(header, rows)


def growth(rounds):
    rows = []
    for spec, depths in _DEPTHS.items():
        for command in _GROWING:
            runs = {depth: _ours(command, spec, "--set", f"depth={depth}") for depth in depths}
            (seconds, mib), (more_seconds, more_mib) = _in_turns(runs, -(-rounds // 5)).values()
            times = f"{number(1000 * seconds)} → {number(1000 * more_seconds)}"
            memory = f"{number(mib)} → {number(more_mib)}"
            ratios = f"{more_seconds / seconds:.1f}×", f"{more_mib / mib:.1f}×"
            rows.append([spec, f"`{command}`", times, ratios[0], memory, ratios[1]])
    header = ["Spec", "Command", "ms", "Growth", "MiB", "Growth"]
    return "From 60 blocks to 600, whole process", table(header, rows)


def imports(rounds):
    def cpu_seconds(command):
        before = os.times()
        _process(command)
        after = os.times()
        return [sum(after[2:4]) - sum(before[2:4])]

    draw = [_ARCHDSL, "draw", "-o", "net.svg"]
    runs = {
        "torchview, torchvision's ResNet-50": [sys.executable, "-c", _TORCHVIEW],
        "`draw torchvision:resnet50`": [*draw, "torchvision:resnet50"],
        "`import torchvision:resnet50`": [_ARCHDSL, "import", "torchvision:resnet50"],
    }
    for depth in 60, 600:
        vit = ["timm:vit_tiny_patch16_224", "--arg", f"depth={depth}"]
        resnet = ["timm:resnet50", "--arg", f"layers={[depth // 4] * 4}"]
        runs[f"`draw`, a ViT of {depth} blocks"] = draw + vit
        runs[f"`draw`, a ResNet of {depth} blocks"] = draw + resnet
    results = _in_turns({key: partial(cpu_seconds, run) for key, run in runs.items()}, rounds)
    rows = [[key, number(seconds)] for key, (seconds,) in results.items()]
    return "Whole process, from a model in Python", table(["Command", "CPU s"], rows)


def count(rounds):
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from torchvision.models.resnet import Bottleneck, ResNet

    import archdsl

    def ours(blocks, side, classes):
        net = archdsl.load("resnet50", blocks=blocks, input=(3, side, side), classes=classes)
        return net.params, net.macs

    def on_meta(blocks, side, classes):
        with torch.device("meta"), FlopCounterMode(display=False) as counter:
            model = ResNet(Bottleneck, blocks, num_classes=classes).eval()
            model(torch.empty(1, 3, side, side))
        return sum(p.numel() for p in model.parameters()), counter.get_total_flops() // 2

    seconds = {ours: [], on_meta: []}
    for n in range(4 * rounds + 1):
        # Another image size changes every shape, so nothing of an earlier variant can be reused.
        variant, answers = ([3, 4, 5 + n % 3, 3], 200 + 4 * n, 1000 + n), set()
        for method, taken in seconds.items():
            started = time.perf_counter()
            answers.add(method(*variant))
            taken.append(time.perf_counter() - started)
        if len(answers) > 1:
            raise SystemExit(f"the two counts differ: {answers}")
    mine, theirs = (1000 * median(taken[1:]) for taken in seconds.values())
    header = ["`load` and count, ms", "Build on the meta device and count, ms", "Speed-up"]
    row = [number(mine), number(theirs), f"{theirs / mine:.1f}×"]
    return "In process, a ResNet-50 variant not seen before", table(header, [row])


def main():
    # `count` comes last: a child's peak memory starts from its parent's, which torch would raise.
    parts = {part.__name__: part for part in (commands, growth, imports, count)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--rounds", type=int, default=5, help="growth takes a fifth as many")
    options = parser.parse_args()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Installed packages have their bytecode.
    print(machine.describe())
    for name, part in parts.items():
        if name in options.parts:
            print("\n### {}\n\n{}".format(*part(options.rounds)), flush=True)


if __name__ == "__main__":
    main()
