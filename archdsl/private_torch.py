"""Every private name of torch's that archdsl uses. A test fails when one of them disappears."""

from torch import nn

MODULE_CALL = nn.Module._call_impl.__code__
"""The code that runs a module's hooks and its `forward`."""
