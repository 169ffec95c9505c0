"""Themes: a colour for every role.

The fills of the layer kinds differ in lightness as well as in hue, so that they stay apart under
protanopia, deuteranopia and tritanopia. In `print` they are greys.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TypeAlias

Theme: TypeAlias = Mapping[str, str]

KINDS = {
    "conv": "convolution",
    "linear": "linear",
    "attention": "attention",
    "capsule": "capsule",
    "norm": "normalisation",
    "activation": "activation",
    "pool": "pooling, resizing",
    "other": "other",
    "block": "block",
}
"""The roles that fill a layer, and what the legend calls them."""
SERIES = 7
"""Colours `series0` and on, for the curves of a profile."""

_ROLES = ("paper", "card", "edge", "outline", "wire", "ink", "muted", "on_block", "accent")


def _theme(roles: str, kinds: str, series: str) -> Theme:
    names = (*_ROLES, *KINDS, *(f"series{i}" for i in range(SERIES)))
    values = f"{roles} {kinds} {series}".split()
    return {name: f"#{value}" for name, value in zip(names, values, strict=True)}


THEMES: dict[str, Theme] = {
    "light": _theme(
        "ffffff f6f7f9 d3d8df 6b7480 39414d 14181f 555e6b ffffff 2b4a7a",
        "abd7f7 f7b060 e8786c b79fe0 fcf3ac 84c2a5 f7c4c9 f4f4f4 2b4a7a",
        "0072b2 d55e00 009e73 cc79a7 e69f00 56b4e9 14181f",
    ),
    "dark": _theme(
        "0f1319 191f28 343d4a 7d8898 b4bdca f1f4f8 a3adbb 0f1319 a9c4ee",
        "1a538f a15912 411b54 7157be 5b5628 1d6f5d 6f343e 262b33 a9c4ee",
        "52afe9 f0803c 28d3a5 e09ac2 f0e442 3d86d6 f1f4f8",
    ),
    "print": _theme(
        "ffffff ffffff 808080 000000 000000 000000 333333 ffffff 000000",
        "cfcfcf b0b0b0 8c8c8c 999999 f1f1f1 ffffff e0e0e0 ffffff 333333",
        "000000 000000 777777 777777 444444 444444 aaaaaa",
    ),
}
