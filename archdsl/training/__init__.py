"""Training a network on images, and the run folders that it leaves.

Opening a run and reading its metrics loads no torch.
"""

from archdsl.training.records import Prediction
from archdsl.training.run import Run

__all__ = ["Prediction", "Run"]
