"""Starting and resuming a run, in every process that was launched.

Whatever can be refused is refused before the run's folder is made. Only the first process writes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import torch

import archdsl
from archdsl import files
from archdsl.api import Network
from archdsl.diagnostics import ArchError, printable
from archdsl.ir.shapes import show
from archdsl.training import checkpoint, pretrained, processes, recipe, run, seen
from archdsl.training.images import Data, Images, ImageShape
from archdsl.training.objective import Scorer, objective_of
from archdsl.training.processes import on_first, say
from archdsl.training.records import DataRecord, Epoch, Levels, Settings
from archdsl.training.reopen import reopen, require_same, seen_by
from archdsl.training.run import Run
from archdsl.training.trainer import Diverged, Trainer


class Prepared(NamedTuple):
    network: Network
    settings: Settings
    selection: seen.Selection
    trainer: Trainer


def prepare(spec: str, network: Network, data: Data, options: Mapping[str, Any]) -> Prepared:
    """All that a new run needs, short of its folder. `options` are fields of the recipe."""
    images = _count_training_images(data)
    arguments, weights = network.settings, options.get("weights")
    source = pretrained.source_run(weights) if weights else None
    network, shape = _fit(network, data, bool(weights), source)
    objective = objective_of(network, len(data.classes))
    chosen = recipe.complete(
        options, network, objective.has_margin, data.may_flip, images, processes.count()
    )
    torch.manual_seed(chosen.seed)
    model, stated, frozen = network.to_torch(), None, tuple[str, ...]()
    if weights:
        other_classes = source is not None and source.settings.data.classes != data.classes
        new_head = bool(chosen.new_head) or other_classes
        report, new_head = pretrained.load_for_training(
            model, weights, new_head, chosen.fresh or ()
        )
        say(f"weights: {report}")
        chosen = chosen.model_copy(update={"new_head": new_head or None})
        stated = pretrained.normalisation(report, shape[0])
        frozen = pretrained.frozen_modules(model, chosen.freeze or (), report)

    levels = data.levels()
    train, tests = _splits(data, shape, levels, chosen.subset, chosen.test_subset)
    inherited = seen_by(source, data) if source else None
    selection = seen.select(
        train, tests, seen.NOTHING if inherited is None else inherited, data.name is not None
    )
    train, tests = train[selection.train], tests[selection.test]
    mean, std = stated or train.statistics()
    whose = "the weights'" if stated else "the training images'"
    say(f"normalisation: {whose}, mean {_numbers(mean)} and deviation {_numbers(std)}")
    settings = Settings(
        spec=spec,
        arguments=arguments,
        data=DataRecord(
            name=data.name,
            folder=data.folder,
            fingerprint=data.fingerprint,
            classes=data.classes,
            shape=shape,
            mean=mean,
            std=std,
            levels=levels,
        ),
        recipe=chosen,
        frozen=frozen,
        versions={"archdsl": archdsl.__version__, "torch": str(torch.__version__)},
    )
    trainer = _trainer(network, Scorer(model, objective), settings, train, tests)
    return Prepared(network, settings, selection, trainer)


def start(
    spec: str, network: Network, data: Data, options: Mapping[str, Any], folder: Path | None
) -> tuple[Path, Epoch]:
    """Trains a new run, in a new folder under `runs/` if none is given."""
    network, settings, selection, trainer = prepare(spec, network, data, options)
    with ExitStack() as stack:

        def create() -> Path:
            place = folder or run.new_folder(network.name if spec == "-" else Path(spec).stem)
            stack.enter_context(run.locked(place))
            run.create(place, settings, network, selection.pack(), _checkpoint(trainer, []))
            return place

        return _finish(on_first(create), trainer, [])


def resume(
    folder: Path, name: str | None, data_folder: str | None, layers: str | None = None
) -> tuple[Path, Epoch]:
    """Trains the epochs that a run still lacks. The data may have moved, but not changed."""
    stored = Run(folder, layers)
    settings, network = stored.settings, stored.network
    with ExitStack() as stack:

        def claim() -> checkpoint.Stored:
            stack.enter_context(run.locked(folder))
            with run.reading(folder / run.CHECKPOINT) as path:
                return checkpoint.read(path)

        state = on_first(claim)
        data = reopen(settings, name, data_folder)
        require_same(data, settings, f"to train on these, start a new run with --weights {folder}")
        subsets = settings.recipe.subset, settings.recipe.test_subset
        train, tests = _splits(data, settings.data.shape, settings.data.levels, *subsets)
        if settings.format > 1:
            selection = seen.read_selection(folder)
            train, tests = train[selection.train], tests[selection.test]
        scorer = Scorer(network.to_torch(), objective_of(network, len(data.classes)))
        trainer = _trainer(network, scorer, settings, train, tests)
        with run.reading(folder / run.CHECKPOINT):
            scaler = trainer.accelerator.scaler
            history = checkpoint.restore(state, trainer.model, trainer.optimizer, scaler)
        say(f"resuming after epoch {len(history)} of {settings.recipe.epochs}")
        if history:  # The run may have been killed between its checkpoint and these.
            on_first(lambda: _publish(folder, trainer, history))
        return _finish(folder, trainer, history)


def _count_training_images(data: Data) -> int:
    """Refuses data that cannot train a classifier and test it."""
    shape = (1, 1, 1)
    if not (count := len(data.train(shape, None))):
        raise ArchError(
            f"`{data.folder}` has only test images", "name a folder that has a training split too"
        )
    if len(data.classes) < 2:
        raise ArchError(
            f"`{data.folder}` has only the class `{data.classes[0]}`, and training needs 2",
            "put each class's images in a folder of its name, such as cat/ and dog/",
        )
    if not len(data.test(shape, None)):
        raise ArchError(
            f"there are no test images in `{data.folder}`",
            "give the classes at least 2 images each, or fill train/CLASS/ and test/CLASS/",
        )
    return count


def _fit(
    network: Network, data: Data, tuning: bool, source: Run | None
) -> tuple[Network, ImageShape]:
    """The network with the data's input and classes, except where the user has set them."""
    sides = network.input_shape[1:]
    own = (sides[0], sides[1]) if len(sides) == 2 else (32, 32)
    size = pretrained.image_size(data.size, own, source) if tuning else data.size or own
    if tuning and not source and recipe.has_tokens(network):
        size = own  # Its patches and positions were learned at that size.
    wanted = {
        "input": "x".join(map(str, (data.channels, *size))),
        "classes": str(len(data.classes)),
    }
    taken = {
        name: value
        for name, value in wanted.items()
        if name in network.arguments and name not in network.settings
    }
    if taken:
        say(f"from the data: {', '.join(f'{name} = {value}' for name, value in taken.items())}")
    network = network.set(**taken)
    if len(network.input_shape) != 3 or network.input_shape[0] not in (1, 3):
        raise ArchError(
            f"images cannot be given the shape {show(network.input_shape)}",
            "the input must be 1 or 3 channels × rows × columns",
        )
    channels, rows, columns = network.input_shape
    if (rows, columns) != data.size:
        say(f"images are scaled and cropped to {rows}x{columns}; `--set input=…` chooses the size")
    if processes.is_first():
        for warning in network.warnings:
            say(warning.render())
    return network, (channels, rows, columns)


def _splits(
    data: Data,
    shape: ImageShape,
    levels: Levels | None,
    subset: int | None,
    test_subset: int | None,
) -> tuple[Images, Images]:
    train = data.train(shape, levels).sample(subset)
    tests = data.test(shape, levels).sample(test_subset)
    classes = ", ".join(data.classes[:5]) + ", …" * (len(data.classes) > 5)
    lines = [
        f"data: {data.title}; {len(train):,} training and {len(tests):,} test images of {classes}",
        *data.notes,
        *(
            f"deep {kind} images: {black:g} is black and {white:g} is white"
            for kind, (black, white) in (levels or {}).items()
        ),
    ]
    for line in lines:
        say(printable(line))
    return train.loaded(), tests.loaded()


def _numbers(values: tuple[float, ...]) -> str:
    return "/".join(f"{value:g}" for value in values)


def _trainer(
    network: Network, scorer: Scorer, settings: Settings, train: Images, tests: Images
) -> Trainer:
    accelerator = processes.accelerator(settings.recipe.precision)
    trainer = Trainer(accelerator, scorer, settings, train, tests)
    chosen = settings.recipe.model_dump(exclude={"precision"}, exclude_none=True)
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    fixed = sum(p.numel() for p in trainer.model.parameters() if not p.requires_grad)
    of_which = f", of which {fixed:,} are frozen" if fixed else ""
    say(f"network: {network.params:,} parameters{of_which}; loss: {scorer.objective}")
    say(f"recipe: {', '.join(f'{name} {value}' for name, value in chosen.items())}")
    device = accelerator.device if accelerator.num_processes == 1 else accelerator.device.type
    say(f"device: {accelerator.num_processes} × {device}, {precision}")
    trainer.rehearse()
    return trainer


def _finish(folder: Path, trainer: Trainer, history: list[Epoch]) -> tuple[Path, Epoch]:
    def plot() -> None:
        from archdsl.training.curves import draw

        files.write_whole(folder / run.CURVES, draw([Run(folder)], "svg"))

    say(f"run: {folder}")
    on_first(lambda: run.clear_drafts(folder))
    epochs = trainer.recipe.epochs
    for number in range(len(history) + 1, epochs + 1):
        try:
            history.append(epoch := trainer.epoch(number))
        except Diverged as reason:
            kept = f"after epoch {number - 1}" if history else "before the first epoch"
            raise ArchError(
                f"{reason}; `{folder}` keeps the checkpoint from {kept}",
                f"start a new run with --lr below {trainer.recipe.lr:g}, or a longer --warmup",
            ) from None
        on_first(lambda: save(folder, trainer, history))
        say(
            f"epoch {number:{len(str(epochs))}}/{epochs}"
            f"  train loss {epoch.train_loss:.4f}, {epoch.train_accuracy:6.2%}"
            f"  test loss {epoch.test_loss:.4f}, {epoch.test_accuracy:6.2%}  {epoch.seconds:.1f} s"
        )
    on_first(lambda: _if_possible(plot, folder))
    return folder, history[-1]


def save(folder: Path, trainer: Trainer, history: list[Epoch]) -> None:
    """The checkpoint goes first: the other files can be made again from it."""
    files.write_whole(folder / run.CHECKPOINT, _checkpoint(trainer, history))
    _publish(folder, trainer, history)


def _checkpoint(trainer: Trainer, history: list[Epoch]) -> bytes:
    return checkpoint.capture(trainer.model, trainer.optimizer, trainer.accelerator.scaler, history)


def _publish(folder: Path, trainer: Trainer, history: list[Epoch]) -> None:
    def write_weights() -> None:
        weights = checkpoint.pack(trainer.model.state_dict(), epoch=str(len(history)))
        files.write_whole(folder / run.WEIGHTS, weights)

    if len(history) < trainer.recipe.epochs:
        _if_possible(write_weights, folder)
    else:
        write_weights()
    _if_possible(lambda: Run(folder).write_metrics(history), folder)


def _if_possible(write: Callable[[], None], folder: Path) -> None:
    """Goes on if a file cannot be replaced, as on Windows while another program has it open."""
    try:
        write()
    except ArchError as error:
        hint = f"it is written again after each epoch, and by `archdsl train --resume {folder}`"
        say(error.diagnostics[0]._replace(severity="warning", hint=hint).render())
