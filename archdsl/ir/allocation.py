"""Building a graph makes many small objects and frees few, which Python does slowly by default."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

new = tuple.__new__
"""Makes a named tuple from all of its fields, in half the time that its class takes."""


@contextmanager
def collector_paused() -> Iterator[None]:
    """The cycle collector would otherwise scan the growing graph over and over."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
