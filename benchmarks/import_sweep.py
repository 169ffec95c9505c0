"""Imports and draws one model of each of timm's 100 families, and of each of torchvision's.

    python benchmarks/import_sweep.py --quick
    python benchmarks/import_sweep.py --jobs 2 --keep specs_out
    python benchmarks/import_sweep.py --only vgg11 resnet50

It prints a row for each model, and then the totals. The status is 1 if any model gives no figure or
another parameter count than its library does. docs/import.md gives the results.
"""

import argparse
import csv
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import timm  # noqa: F401  Once, for all of the processes.
import torch
import torchvision
from tables import table

from archdsl import ArchError
from archdsl.importer.pipeline import from_source
from archdsl.importer.sources import ModelSource
from archdsl.ir.flat import flatten

_TORCHVISION = """alexnet convnext_tiny densenet121 efficientnet_b0 efficientnet_v2_s googlenet
inception_v3 maxvit_t mnasnet0_5 mobilenet_v2 mobilenet_v3_small regnet_x_400mf regnet_y_400mf
resnet50 resnext50_32x4d shufflenet_v2_x0_5 squeezenet1_1 swin_t swin_v2_t vgg11_bn vit_b_16
wide_resnet50_2"""


class Model(NamedTuple):
    library: str
    name: str
    inputs: tuple[str, ...] = ()
    parameters: int | None = None


class Result(NamedTuple):
    model: Model
    seconds: float
    lines: int | None = None
    is_drawn: bool = False
    is_counted: bool = False
    externs: int = 0
    difference: float | None = None
    notes: tuple[str, ...] = ()


def models():
    with open(Path(__file__).with_name("import_list.tsv"), encoding="utf-8") as file:
        rows = list(csv.reader(file, delimiter="\t"))[1:]
    listed = [Model("timm", name, (shape,), int(count)) for name, shape, count in rows]
    return listed + [Model("torchvision", name) for name in _TORCHVISION.split()]


def _torchvision_count(name):
    """Without the auxiliary classifiers, which exist only in training."""
    has_more = name in ("googlenet", "inception_v3")
    options = {"aux_logits": False, "init_weights": False} if has_more else {}
    return sum(p.numel() for p in torchvision.models.get_model(name, **options).parameters())


def _one(model, quick, keep):
    started = time.process_time()
    result = Result(model, 0.0)
    try:
        net = from_source(ModelSource(f"{model.library}:{model.name}", model.inputs), not quick)
        result = result._replace(
            lines=len(net.spec.splitlines()),
            externs=sum(layer.op.category == "opaque" for layer in flatten(net.ir).layers),
            difference=net.difference,
            notes=(*net.remarks, *[warning.message for warning in net.warnings]),
        )
        if keep:
            (keep / f"{model.library}_{model.name}.arch").write_text(net.spec, encoding="utf-8")
        result = result._replace(seconds=time.process_time() - started)
        count = model.parameters or _torchvision_count(model.name)
        result = result._replace(is_counted=net.params == count)
        net.summary()
        net.draw(keep and keep / f"{model.library}_{model.name}.svg")
        return result._replace(is_drawn=True)
    except Exception as error:  # One model's crash must not hide the others' results.
        text = error.diagnostics[0].message if isinstance(error, ArchError) else repr(error)
        return result._replace(notes=(f"FAILED: {text}", *result.notes))


def _row(result):
    difference = "" if result.difference is None else f"{result.difference:.0e}"
    count = "exact" if result.is_counted else "WRONG"
    cells = result.lines or "", count, result.externs, difference, f"{result.seconds:.1f}"
    name = f"{result.model.library}:{result.model.name}"
    return f"| {name} | {' | '.join(map(str, cells))} | {'; '.join(result.notes)[:300]} |"


def _totals(library, results, quick):
    whole = [r for r in results if r.lines and not r.externs]
    lines = [r.lines for r in results if r.lines]
    return [
        library,
        len(results),
        sum(r.is_drawn for r in results),
        sum(r.is_counted for r in results),
        len(whole),
        "not run" if quick else sum(r.difference is not None for r in whole),
        f"{median(lines):g}" if lines else "",
        f"{median(r.seconds for r in results):.1f}",
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="no proof, and so no weights")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these models or libraries")
    parser.add_argument("--jobs", type=int, default=1, help="processes, each of one thread")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="save specs and figures here")
    options = parser.parse_args()
    chosen = [m for m in models() if not options.only or {m.library, m.name} & {*options.only}]
    if not chosen:
        parser.error("--only names no model of the list")
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    header = ["Model", "Lines", "Parameters", "`extern`", "Difference", "CPU s", "Notes"]
    print(table(header, []))
    results = []
    with ProcessPoolExecutor(options.jobs) as pool:
        for result in pool.map(partial(_one, quick=options.quick, keep=options.keep), chosen):
            results.append(result)
            print(_row(result), flush=True)
    header = ["Library", "Models", "Drawn", "Exact count", "No `extern`", "and proved"]
    rows = [
        _totals(library, [r for r in results if r.model.library == library], options.quick)
        for library in dict.fromkeys(m.library for m in chosen)
    ]
    print("\n" + table([*header, "Median lines", "Median CPU s"], rows))
    raise SystemExit(not all(r.is_drawn and r.is_counted for r in results))


if __name__ == "__main__":
    main()
