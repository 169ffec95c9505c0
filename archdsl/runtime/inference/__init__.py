"""`optimize`: a copy of a module, rewritten for inference.

The steps, in order: `trace` records the forward pass, `recognise` names the operations that it
knows, `rewrite` folds and fuses them, and `program` runs the result. `module` decides on every
call whether that program may stand in for the model.
"""

from archdsl.runtime.inference.module import optimize

__all__ = ["optimize"]
