"""Kernels that are generated at run time, through llvmlite, for the processor at hand."""
