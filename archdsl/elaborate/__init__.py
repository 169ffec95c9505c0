"""Syntax tree to checked graph: expressions, calls, stages, widening and imports."""
