"""Epochs of training and testing.

An epoch's result depends only on the weights and optimizer state that enter it, the recipe and its
own number. That is what makes a resumed run equal to an unbroken one.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import broadcast
from torch import Tensor, nn
from tqdm import tqdm

from archdsl.diagnostics import ArchError
from archdsl.training.batches import Batch, Feeder
from archdsl.training.images import Images
from archdsl.training.objective import Scorer
from archdsl.training.recipe import learning_rate
from archdsl.training.records import DataRecord, Epoch, Recipe, Settings

_STEPS_PER_LOOK = 20
"""Reading a loss makes the CPU wait for the GPU, so it is not done at every step."""
_REHEARSALS = 5
_MATRIX_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose2d)


class Diverged(Exception):
    """The loss or a weight is no longer a finite number."""


class Score(NamedTuple):
    loss: float
    correct: int
    images: int

    @property
    def accuracy(self) -> float:
        return self.correct / self.images


class _Tally:
    """Keeps batches' results on the device until they are wanted, then adds all the processes'."""

    def __init__(self, accelerator: Any) -> None:
        self.accelerator, self.sums = accelerator, np.zeros(3)
        self.waiting: list[tuple[Tensor, Tensor, int]] = []

    def add(self, loss: Tensor, correct: Tensor, images: int) -> None:
        self.waiting.append((loss.detach(), correct, images))

    def total(self) -> Score:
        sums = torch.zeros(3, device=self.accelerator.device)
        if self.waiting:
            losses, corrects, sizes = zip(*self.waiting, strict=True)
            images = torch.tensor(sizes, dtype=sums.dtype, device=sums.device)
            rows = [torch.stack(losses) * images, torch.stack(corrects), images]
            sums = torch.stack(rows).sum(1)
        self.waiting.clear()
        self.sums += self.accelerator.reduce(sums, "sum").tolist()
        loss, correct, count = self.sums.tolist()
        return Score(loss / count, round(correct), round(count))


def feeder_for(accelerator: Any, data: DataRecord, batch_size: int) -> Feeder:
    place = accelerator.device, accelerator.process_index, accelerator.num_processes
    return Feeder(data, batch_size, *place)


def test(accelerator: Any, scorer: Scorer, batches: Iterable[Batch]) -> Score:
    """Always in float32, so that the figure does not depend on how the weights were trained."""
    scorer.eval()
    tally = _Tally(accelerator)
    with torch.no_grad():
        for batch in batches:
            tally.add(*scorer.score(batch), len(batch.labels))
    return tally.total()


class Trainer:
    def __init__(
        self, accelerator: Any, scorer: Scorer, settings: Settings, train: Images, test: Images
    ) -> None:
        self.accelerator, self.scorer, self.recipe = accelerator, scorer, settings.recipe
        self.train_images, self.test_images = train, test
        processes = accelerator.num_processes
        batch_size = min(self.recipe.batch_size, len(train) - len(train) % processes or len(train))
        if batch_size % processes:
            raise ArchError(
                f"{processes} processes cannot share a batch of {batch_size}",
                f"the batch size must be a multiple of {processes}",
            )
        self.steps = len(train) // batch_size
        self.feeder = feeder_for(accelerator, settings.data, batch_size)
        self.model = scorer.to(accelerator.device).model
        self._frozen = [self.model.get_submodule(name) for name in settings.frozen]
        for layer in self._frozen:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        self.optimizer = _optimizer(self.model, self.recipe, fused=accelerator.scaler is None)
        self._parallel, self._stepper = accelerator.prepare(scorer, self.optimizer)

    def _set_training(self) -> None:
        """A frozen batch norm keeps its statistics too."""
        self._parallel.train()
        for layer in self._frozen:
            layer.training = False

    def rehearse(self) -> None:
        """Runs some passes and forgets them.

        A module's first passes can round differently from its later ones: they come before CUDA
        graphs are recorded, and before DistributedDataParallel settles its buckets. Without this,
        they would fall on other steps in a resumed run.
        """
        before = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        batch = next(self.feeder.train(self.train_images, self.recipe, 0))
        alone = self.accelerator.device.type == "cpu" and self.accelerator.num_processes == 1
        self._set_training()
        try:
            for _ in range(1 if alone else _REHEARSALS):
                self.accelerator.backward(self._parallel(*batch)[0])
                self.optimizer.zero_grad()
        except ValueError as error:  # Batch norm's refusal of a single value.
            raise ArchError(
                f"batches of {len(batch.labels)} cannot train this network: {error}",
                "use a larger --batch-size, or more images",
            ) from None
        self.model.load_state_dict(before)

    def epoch(self, number: int) -> Epoch:
        """Trains and tests. `number` counts from 1. Raises Diverged."""
        start = time.perf_counter()
        trained = self.train(number)
        # Each process has batch norm statistics of its own, and the first one's are saved.
        broadcast(list(self.model.buffers()))
        tested = test(self.accelerator, self.scorer, self.feeder.test(self.test_images))
        values = [x.flatten() for x in self.model.state_dict().values() if x.is_floating_point()]
        if not (math.isfinite(tested.loss) and torch.cat(values).isfinite().all()):
            raise Diverged(f"the weights overflowed to NaN or infinity in epoch {number}")
        return Epoch(
            epoch=number,
            lr=float(f"{self.optimizer.param_groups[0]['lr']:.6g}"),
            train_loss=round(trained.loss, 6),
            train_accuracy=round(trained.accuracy, 6),
            test_loss=round(tested.loss, 6),
            test_accuracy=round(tested.accuracy, 6),
            test_images=tested.images,
            seconds=round(time.perf_counter() - start, 2),
        )

    def train(self, number: int) -> Score:
        accelerator, recipe = self.accelerator, self.recipe
        seeds = np.random.SeedSequence([recipe.seed, number])
        order_seed, *own_seeds = seeds.generate_state(1 + accelerator.num_processes).tolist()
        torch.manual_seed(own_seeds[accelerator.process_index])
        self._set_training()
        tally = _Tally(accelerator)
        with progress(
            self.feeder.train(self.train_images, recipe, order_seed),
            accelerator,
            desc=f"epoch {number}/{recipe.epochs}",
            total=self.steps,
        ) as bar:
            for step, batch in enumerate(bar, 1):
                rate = learning_rate(recipe, (number - 1) * self.steps + step - 1, self.steps)
                for group in self.optimizer.param_groups:
                    group["lr"] = rate
                loss, correct = self._parallel(*batch)
                accelerator.backward(loss)
                if recipe.clip:
                    accelerator.clip_grad_norm_(self.model.parameters(), recipe.clip)
                self._stepper.step()
                self.optimizer.zero_grad()
                tally.add(loss, correct, len(batch.labels))
                if step % _STEPS_PER_LOOK == 0 or step == self.steps:
                    score = tally.total()
                    if not math.isfinite(score.loss):
                        raise Diverged(
                            f"the loss became NaN or infinite by step {step} of epoch {number}"
                        )
                    bar.set_postfix_str(f"loss {score.loss:.3f}, {score.accuracy:.1%}", False)
        return score


def progress(batches: Iterable[Batch], accelerator: Any, **options: Any) -> tqdm[Batch]:
    """A bar in the first process, if there is a terminal to show it on."""
    hidden = None if accelerator.is_main_process else True
    return tqdm(batches, unit="batch", leave=False, disable=hidden, **options)


def _optimizer(model: nn.Module, recipe: Recipe, fused: bool) -> torch.optim.Optimizer:
    """Fused SGD leaves its momentum unset if fp16's loss scaling skips the first step."""
    shared: dict[str, Any] = {"lr": recipe.lr, "weight_decay": recipe.weight_decay}
    groups: list[dict[str, Any]] = [{"params": list(model.parameters())}]
    if recipe.decay_on == "matrices":
        layers = [layer for layer in model.modules() if isinstance(layer, _MATRIX_LAYERS)]
        matrices = {id(layer.weight) for layer in layers}
        groups = [
            {"params": [p for p in model.parameters() if id(p) in matrices]},
            {"params": [p for p in model.parameters() if id(p) not in matrices], "weight_decay": 0},
        ]
    if recipe.optimizer == "adam":
        betas = recipe.momentum, 0.999
        return torch.optim.AdamW(groups, betas=betas, fused=fused or None, **shared)
    return torch.optim.SGD(groups, momentum=recipe.momentum, fused=fused or None, **shared)
