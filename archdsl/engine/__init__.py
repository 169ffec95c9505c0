"""The engine: runs any module faster, with the results that plain PyTorch gives.

`attach` hands a module's calls to its `runner`. On the first call of each kind, `guards` traces
`forward` and shows that it does the same every time, `passes` rewrites the trace into fused
`operations`, each with the `kernels` that prove right for it, and `plan` orders them. A later call
checks the guards and runs the plan, or on CUDA its `replay`.
"""

from archdsl.engine.attach import speed_up
from archdsl.engine.explanation import explain
from archdsl.engine.frozen import optimize

__all__ = ["explain", "optimize", "speed_up"]
