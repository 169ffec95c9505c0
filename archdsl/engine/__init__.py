"""The engine, to which a generated file hands its model."""

from typing import TypeVar

Model = TypeVar("Model")


def speed_up(model: Model) -> Model:
    """The model, which has no rewrites yet and runs as plain PyTorch."""
    return model
