"""What a run stores about itself.

These models are a file format. A field that is added gets a default that describes the runs made
before it, and any other change raises FORMAT and keeps a reader for the earlier ones.
"""

from __future__ import annotations

from typing import Literal

from pydantic import BaseModel, ConfigDict, NonNegativeFloat, NonNegativeInt, PositiveInt

from archdsl.diagnostics import ArchError

FORMAT = 1


def check_format(number: object, path: object) -> None:
    if not str(number).isdecimal():
        raise ArchError(f"`{path}` has no format version, so archdsl did not write it")
    if int(str(number)) > FORMAT:
        raise ArchError(
            f"`{path}` has format {number}, and this archdsl reads formats up to {FORMAT}",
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


class DataRecord(_Record):
    """`name` is None for a folder of images, and `folder` for a data set that is found by name.

    The network sees (pixels / 255 - mean) / std, at `shape`.
    """

    name: str | None
    folder: str | None
    fingerprint: str
    classes: tuple[str, ...]
    shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    mean: tuple[float, ...]
    std: tuple[float, ...]


class Settings(_Record):
    """`run.json`. `spec` and `arguments` are as the command gave them."""

    format: int = FORMAT
    spec: str
    arguments: dict[str, str]
    data: DataRecord
    recipe: Recipe
    versions: dict[str, str]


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
