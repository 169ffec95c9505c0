"""Stored copies from `optimize` name their class here."""

from archdsl.engine.frozen import Optimized

__all__ = ["Optimized"]
