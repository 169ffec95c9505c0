"""Blocks for any arguments: their derivations, worked out into formulas.

`terms` and `functions` are the algebra. `families` sorts the blocks of a network by definition,
`walk` follows one derivation, and `forms` keeps one result for all instances that agree.
"""
