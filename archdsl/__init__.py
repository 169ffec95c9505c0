"""A compiler for neural network architectures.

Each name loads its module on first use, so that `import archdsl` costs nothing and torch is
imported only by what needs it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from archdsl.api import Network, load, parse
    from archdsl.diagnostics import ArchError, SpecError
    from archdsl.engine import explain, optimize, speed_up
    from archdsl.importer.pipeline import from_torch
    from archdsl.runtime.losses import margin_loss, reconstruction_loss
    from archdsl.runtime.weights import import_weights

__version__ = "0.1.0"
__all__ = [
    "ArchError",
    "Network",
    "SpecError",
    "explain",
    "from_torch",
    "import_weights",
    "load",
    "margin_loss",
    "optimize",
    "parse",
    "reconstruction_loss",
    "speed_up",
]

_HOMES = {
    "ArchError": "diagnostics",
    "SpecError": "diagnostics",
    "explain": "engine",
    "from_torch": "importer.pipeline",
    "import_weights": "runtime.weights",
    "margin_loss": "runtime.losses",
    "optimize": "engine",
    "reconstruction_loss": "runtime.losses",
    "speed_up": "engine",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'archdsl' has no attribute {name!r}")
    return getattr(import_module(f"archdsl.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
