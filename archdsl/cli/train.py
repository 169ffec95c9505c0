"""`archdsl train`."""

from __future__ import annotations

import argparse
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from archdsl.cli import common
from archdsl.cli.runs import add_data, add_device, require_extra
from archdsl.diagnostics import ArchError

if TYPE_CHECKING:
    from archdsl.training.records import Settings

EXAMPLES = """\
archdsl train resnet20 --data fashion-mnist --epochs 10
archdsl train my.arch --data photos/ --set input=3x64x64 -o runs/mine
archdsl train resnet18 --data photos/ --weights timm/resnet18.a1_in1k
archdsl train --resume runs/mine
torchrun --nproc-per-node 4 -m archdsl train pyramidnet_a270 --data cifar10
"""


def _number(kind: type, least: int, below: float = math.inf) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < below:
            limit = f" and below {below}" if below < math.inf else ""
            raise argparse.ArgumentTypeError(f"must be at least {least}{limit}, but is {text}")
        return value

    parse.__name__ = "whole number" if kind is int else "number"  # For argparse's message.
    return parse


def _source(text: str) -> str:
    """A path is kept in full, so that the run records it. A name on Hugging Face is no path."""
    if not text:
        raise argparse.ArgumentTypeError("must not be empty")
    is_path = os.path.exists(text) or os.path.exists(text.rpartition("#")[0])
    return os.path.abspath(text) if is_path else text


def configure(parser: argparse.ArgumentParser) -> None:
    common.add_spec(parser, nargs="?")
    common.add_layers(parser)
    add_data(parser)
    add_device(parser)
    parser.add_argument("-o", "--output", metavar="RUN", help="a new folder (default: runs/SPEC)")
    parser.add_argument(
        "--resume",
        nargs="?",
        const=True,
        metavar="RUN",
        help="continue RUN; without RUN, continue the run at -o, or start it if there is none",
    )
    tuning = "With --weights, the defaults are for fine-tuning: adam, small batches, warm-up."
    tuning += " A network with tokens gets a transformer's: adam, decay of 0.05, warm-up."
    add = parser.add_argument_group("recipe", tuning).add_argument
    count, amount = _number(int, 1), _number(float, 0, 10**30)
    add("--epochs", type=count, metavar="N", help="default: 30")
    add("--batch-size", type=count, metavar="N", help="over all processes (default: 128)")
    add("--optimizer", choices=("sgd", "adam"), help="default: sgd; adam for capsules, tokens")
    add("--lr", type=amount, metavar="RATE", help="default: 0.1 for sgd, 0.001 for adam")
    add("--momentum", type=_number(float, 0, 1), metavar="X", help="default: 0.9")
    add("--weight-decay", type=amount, metavar="X", help="default: 0.0001 for sgd, 0 for adam")
    add("--decay-on", choices=("all", "matrices"), help="default: all; matrices with tokens")
    add("--clip", type=amount, metavar="NORM", help="gradients (default: 0, off; 1 with tokens)")
    add("--schedule", choices=("cosine", "step"), help="how the rate decays (default: cosine)")
    add("--warmup", type=amount, metavar="EPOCHS", help="default: 1 from 50 layers deep, else 0")
    add("--shift", type=_number(int, 0), metavar="PIXELS", help="pad and crop (default: side / 8)")
    add("--flip", action=argparse.BooleanOptionalAction, help="mirror (default: unless digits)")
    add("--seed", type=_number(int, 0, 2**64), metavar="N", help="default: 0")
    add("--subset", type=count, metavar="N", help="train on only N images")
    add("--test-subset", type=count, metavar="N", help="test on only N images")
    add("--weights", type=_source, metavar="SOURCE", help="a file, run or Hugging Face name")
    add("--new-head", action="store_true", default=None, help="…without its classifier")
    add("--fresh", action="append", metavar="LAYER", help="…or this layer; may be repeated")
    add(
        "--freeze",
        action="append",
        metavar="LAYER",
        help="do not train this layer or stage, or the whole `backbone`; may be repeated",
    )
    add(
        "--precision",
        choices=("auto", "fp32", "bf16", "fp16"),
        help="default: auto, which is mixed on a GPU",
    )


def run(args: argparse.Namespace) -> None:
    named = isinstance(args.resume, str)
    if not named and not (args.spec and args.data) and not (args.resume and args.output):
        raise common.UsageError("give a SPEC and --data, or --resume RUN")
    if args.resume is True and not args.output:
        raise common.UsageError("--resume needs the run's folder: --resume RUN")
    if named and args.output and os.path.abspath(args.output) != os.path.abspath(args.resume):
        raise common.UsageError("a run resumes in its own folder, so leave out -o")
    if (args.new_head or args.fresh or args.freeze) and not (args.weights or named):
        raise common.UsageError("--new-head, --fresh and --freeze go with --weights")
    require_extra("accelerate", "matplotlib", "torchvision")
    from archdsl.training import run as runs
    from archdsl.training.records import Recipe

    place = args.resume if named else args.output
    folder = Path(place) if place else None
    options = {n: v for n in Recipe.model_fields if (v := getattr(args, n)) is not None}
    resuming = folder and args.resume and (named or runs.is_run(folder) or not args.spec)
    # These checks come before torch, which takes seconds to load.
    if folder and resuming:
        _require_unchanged(runs.Run(folder).settings, args, options)
    elif not args.data:
        raise common.UsageError("a new run needs --data")
    else:
        if folder:
            runs.check_free(folder)
        network = common.load(args.spec, args.settings, warn=False)

    from archdsl.training import jobs, processes
    from archdsl.training.datasets import open_data

    with processes.launched(args.device, "use a smaller --batch-size"):
        if processes.on_first(lambda: bool(resuming)) != bool(resuming):
            raise ArchError(f"some machines have the run `{folder}`, and some do not")
        if folder and resuming:
            folder, last = jobs.resume(folder, args.data, args.data_dir, args.layers)
        else:
            network = network.with_layers(args.layers)
            data = open_data(args.data, args.data_dir)
            folder, last = jobs.start(args.spec, network, data, options, folder)
        if processes.is_first():
            print(
                f"{folder}: test accuracy {last.test_accuracy:.2%} on {last.test_images:,} images"
            )


def _require_unchanged(stored: Settings, args: argparse.Namespace, options: dict[str, Any]) -> None:
    """The command that started a run may be repeated with --resume, but not altered."""
    pairs: list[tuple[str, object, object]] = [("SPEC", args.spec or stored.spec, stored.spec)]
    pairs += [(f"--set {n}", v, stored.arguments.get(n)) for n, v in dict(args.settings).items()]
    pairs += [
        (f"--{name.replace('_', '-')}", value, getattr(stored.recipe, name))
        for name, value in options.items()
    ]
    for option, given, kept in pairs:
        # The weights that the run started from need no longer be there.
        if given != kept and not (option == "--weights" and os.path.abspath(str(given)) == kept):
            raise ArchError(
                f"{option} is {given} here, but {'unset' if kept is None else kept} in the run",
                "a run resumes as it started; to go on in another way, start a new one with "
                "--weights RUN",
            )
