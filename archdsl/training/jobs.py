"""Starting, resuming and evaluating a run, in every process that was launched.

Whatever can be refused is refused before the run's folder is made. Only the first process writes.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import ExitStack
from math import ceil
from pathlib import Path
from typing import Any

import torch

import archdsl
from archdsl import files
from archdsl.api import Network
from archdsl.diagnostics import ArchError, listed
from archdsl.ir.shapes import show
from archdsl.training import checkpoint, processes, recipe, run
from archdsl.training.datasets import open_data
from archdsl.training.images import Data, Images, ImageShape
from archdsl.training.objective import Scorer, objective_of
from archdsl.training.processes import on_first, say
from archdsl.training.records import DataRecord, Epoch, Recipe, Settings
from archdsl.training.run import Run
from archdsl.training.trainer import Diverged, Score, Trainer, feeder_for, progress, test


def prepare(
    spec: str, network: Network, data: Data, options: Mapping[str, Any]
) -> tuple[Network, Settings, Trainer]:
    """All that a new run needs, short of its folder. `options` are fields of the recipe."""
    arguments = network.settings
    network, shape = _fit(network, data)
    objective = objective_of(network, len(data.classes))
    train, tests = _splits(data, shape, options.get("subset"), options.get("test_subset"))
    mean, std = train.statistics()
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
        ),
        recipe=recipe.complete(
            options, network, objective.has_margin, data.may_flip, processes.count()
        ),
        versions={"archdsl": archdsl.__version__, "torch": str(torch.__version__)},
    )
    torch.manual_seed(settings.recipe.seed)
    model = network.to_torch()
    if settings.recipe.weights:
        _import_weights(model, Path(settings.recipe.weights), settings.recipe)
    return network, settings, _trainer(network, Scorer(model, objective), settings, train, tests)


def start(
    spec: str, network: Network, data: Data, options: Mapping[str, Any], folder: Path | None
) -> tuple[Path, Epoch]:
    """Trains a new run, in a new folder under `runs/` if none is given."""
    network, settings, trainer = prepare(spec, network, data, options)
    with ExitStack() as stack:

        def create() -> Path:
            place = folder or run.new_folder(network.name if spec == "-" else Path(spec).stem)
            stack.enter_context(run.locked(place))
            run.create(place, settings, network, _checkpoint(trainer, []))
            return place

        return _finish(on_first(create), trainer, [])


def resume(folder: Path, name: str | None, data_folder: str | None) -> tuple[Path, Epoch]:
    """Trains the epochs that a run still lacks. The data may have moved, but not changed."""
    stored = Run(folder)
    settings, network = stored.settings, stored.network
    with ExitStack() as stack:

        def claim() -> checkpoint.Stored:
            stack.enter_context(run.locked(folder))
            with run.reading(folder / run.CHECKPOINT) as path:
                return checkpoint.read(path)

        state = on_first(claim)
        data = _reopen(settings.data, name, data_folder)
        _require_same(data, settings.data)
        subsets = settings.recipe.subset, settings.recipe.test_subset
        train, tests = _splits(data, settings.data.shape, *subsets)
        scorer = Scorer(network.to_torch(), objective_of(network, len(data.classes)))
        trainer = _trainer(network, scorer, settings, train, tests)
        with run.reading(folder / run.CHECKPOINT):
            scaler = trainer.accelerator.scaler
            history = checkpoint.restore(state, trainer.model, trainer.optimizer, scaler)
        say(f"resuming after epoch {len(history)} of {settings.recipe.epochs}")
        if history:  # The run may have been killed between its checkpoint and these.
            on_first(lambda: _publish(folder, trainer, history))
        return _finish(folder, trainer, history)


def evaluate(stored: Run, name: str | None, data_folder: str | None) -> Score:
    """Tests a run's weights on its own test images, or on another data set's."""
    settings, record = stored.settings, stored.settings.data
    data = _reopen(record, name, data_folder)
    if name is None:
        _require_same(data, record)
    if unknown := [label for label in data.classes if label not in record.classes]:
        raise ArchError(
            f"the run was not trained on the class `{unknown[0]}`",
            f"its classes are {listed(record.classes[:10])}" + "…" * (len(record.classes) > 10),
        )
    if data.fingerprint != record.fingerprint:
        images = (data.everything or data.test)(record.shape)
    else:
        images = data.test(record.shape).sample(None if name else settings.recipe.test_subset)
    images = images.loaded()
    images.labels = torch.tensor([record.classes.index(c) for c in data.classes])[images.labels]
    accelerator = processes.accelerator("fp32")
    scorer = Scorer(stored.to_torch(), objective_of(stored.network, len(record.classes)))
    batches = feeder_for(accelerator, record, settings.recipe.batch_size).test(images)
    total = ceil(len(images) / settings.recipe.batch_size)
    with progress(batches, accelerator, desc="testing", total=total) as bar:
        return test(accelerator, scorer.to(accelerator.device), bar)


def _fit(network: Network, data: Data) -> tuple[Network, ImageShape]:
    """The network with the data's input and classes, except where the user has set them."""
    size = data.size or network.input_shape[1:]
    if len(size) != 2:
        size = (32, 32)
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


def _import_weights(model: torch.nn.Module, path: Path, chosen: Recipe) -> None:
    path = Run(path).weights if path.is_dir() else path
    try:
        imported = archdsl.import_weights(
            model, path, new_head=bool(chosen.new_head), fresh=chosen.fresh or ()
        )
    except ArchError as error:  # Its hints name the Python arguments.
        hint = (error.diagnostics[0].hint or "").replace("`new_head=True`", "--new-head")
        hint = re.sub(r"`fresh='(.*)'`", r"--fresh \1", hint)
        raise ArchError(error.diagnostics[0].message, hint) from None
    say(f"weights: {imported}")


def _splits(
    data: Data, shape: ImageShape, subset: int | None, test_subset: int | None
) -> tuple[Images, Images]:
    train, tests = data.train(shape).sample(subset), data.test(shape).sample(test_subset)
    say(f"data: {data.title}; {len(train):,} training and {len(tests):,} test images")
    return train.loaded(), tests.loaded()


def _reopen(record: DataRecord, name: str | None, folder: str | None) -> Data:
    return open_data(name, folder) if name else open_data(record.name, folder or record.folder)


def _require_same(data: Data, record: DataRecord) -> None:
    if data.fingerprint != record.fingerprint:
        raise ArchError(
            f"the images in `{data.folder or data.name}` are not those that the run started with",
            "name the original data with --data",
        )


def _trainer(
    network: Network, scorer: Scorer, settings: Settings, train: Images, tests: Images
) -> Trainer:
    accelerator = processes.accelerator(settings.recipe.precision)
    trainer = Trainer(accelerator, scorer, settings, train, tests)
    chosen = settings.recipe.model_dump(exclude={"precision"}, exclude_none=True)
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
    say(f"network: {network.params:,} parameters; loss: {scorer.objective}")
    say(f"recipe: {', '.join(f'{name} {value}' for name, value in chosen.items())}")
    say(f"device: {accelerator.num_processes} × {accelerator.device.type}, {precision}")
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
    on_first(plot)
    return folder, history[-1]


def save(folder: Path, trainer: Trainer, history: list[Epoch]) -> None:
    """The checkpoint goes first: the other files can be made again from it."""
    files.write_whole(folder / run.CHECKPOINT, _checkpoint(trainer, history))
    _publish(folder, trainer, history)


def _checkpoint(trainer: Trainer, history: list[Epoch]) -> bytes:
    return checkpoint.capture(trainer.model, trainer.optimizer, trainer.accelerator.scaler, history)


def _publish(folder: Path, trainer: Trainer, history: list[Epoch]) -> None:
    weights = checkpoint.pack(trainer.model.state_dict(), epoch=str(len(history)))
    files.write_whole(folder / run.WEIGHTS, weights)
    Run(folder).write_metrics(history)
