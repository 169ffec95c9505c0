"""The decompiler: a running module becomes a spec."""
