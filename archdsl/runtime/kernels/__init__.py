"""Helpers that the generator pastes into a tuned module, each only where it is used.

They import nothing but torch and each other, and no two of them share a top-level name.
"""
