"""Costs, receptive fields, warnings and differences, all from the graph alone."""
