"""The tuned path: graph patterns, and the helpers that compute them faster."""

from __future__ import annotations

from archdsl.backends.pytorch.steps import Step
from archdsl.ir.graph import Block, Graph


def rewrite(block: Block, steps: list[Step], graph: Graph) -> list[Step]:
    """The steps of the `forward` of a block that becomes a class."""
    return steps


def container(block: Block, plain: str) -> str:
    """What builds a stage or straight chain, where the textbook form calls `plain`."""
    return plain


def decorators(graph: Graph) -> list[str]:
    """Helpers that wrap the network's class."""
    return []
