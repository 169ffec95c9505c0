"""Shapes, operations and the checked graph."""
