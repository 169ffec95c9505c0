"""What a run stores about itself.

These models are a file format. A field that is added gets a default that describes the runs made
before it, and any other change raises FORMAT and keeps a reader for the earlier ones.
"""

from __future__ import annotations

from typing import Literal, NamedTuple, TypeAlias

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt

from archdsl.diagnostics import ArchError

FORMAT = 2

NumberKind: TypeAlias = Literal["integer", "float"]
Levels: TypeAlias = dict[NumberKind, tuple[float, float]]
"""The values of black and of white in images of 16 or more bits, for each kind of number."""


def check_format(number: object, path: object, newest: int = FORMAT) -> None:
    if not str(number).isdecimal():
        raise ArchError(f"`{path}` has no format version, so archdsl did not write it")
    if int(str(number)) > newest:
        raise ArchError(
            f"`{path}` has format {number}, and this archdsl reads formats up to {newest}",
            "upgrade archdsl",
        )


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Recipe(_Record):
    """Every choice that decides the result. Each field is the option of the same name."""

    epochs: PositiveInt
    batch_size: PositiveInt
    optimizer: Literal["sgd", "adam"]
    lr: NonNegativeFloat
    momentum: NonNegativeFloat
    weight_decay: NonNegativeFloat
    schedule: Literal["cosine", "step"]
    warmup: NonNegativeFloat
    shift: NonNegativeInt
    flip: bool
    seed: NonNegativeInt
    subset: PositiveInt | None = None
    test_subset: PositiveInt | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    weights: str | None = None
    new_head: bool | None = None
    fresh: list[str] | None = None
    freeze: list[str] | None = None
    decay_on: Literal["all", "matrices"] = "all"
    clip: NonNegativeFloat = 0


class DataRecord(_Record):
    """`name` is None for a folder of images, and `folder` for a data set that is found by name.

    The network sees (pixels - mean) / std at `shape`, with pixels scaled to run from 0 to 1.
    `levels` is None in format 1, which cut deep images down to 8 bits whatever their range.
    """

    name: str | None
    folder: str | None
    fingerprint: str
    classes: tuple[str, ...]
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    levels: Levels | None = None


class Settings(_Record):
    """`run.json`. `spec` and `arguments` are as the command gave them.

    `frozen` are the submodules that the recipe's `freeze` stands for.
    """

    format: int = FORMAT
    spec: str
    arguments: dict[str, str]
    data: DataRecord
    recipe: Recipe
    frozen: tuple[str, ...] = ()
    versions: dict[str, str]


class Prediction(NamedTuple):
    """An image's path, the name of its likeliest class, and that class's probability."""

    file: str
    label: str
    probability: float


class Epoch(_Record):
    """A row of `metrics.csv`. The training figures are means over the epoch's augmented batches."""

    epoch: int
    lr: float
    train_loss: float
    train_accuracy: float
    test_loss: float
    test_accuracy: float
    test_images: int
    seconds: float
