"""Colours, as seen with each kind of colour blindness (Machado, Oliveira and Fernandes 2009)."""

from itertools import combinations

import numpy as np
import pytest
from skimage.color import deltaE_ciede2000, rgb2lab

from archdsl.backends.figure.themes import KINDS, SERIES, THEMES

VISION = {
    "full": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}


def linear(colour):
    values = np.array(list(bytes.fromhex(colour[1:]))) / 255
    return np.where(values <= 0.04045, values / 12.92, ((values + 0.055) / 1.055) ** 2.4)


def seen(colour, vision):
    values = np.clip(np.array(VISION[vision]) @ linear(colour), 0, 1)
    return rgb2lab(
        np.where(values <= 0.0031308, 12.92 * values, 1.055 * values ** (1 / 2.4) - 0.055)
    )


@pytest.mark.parametrize("vision", VISION)
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_kinds_and_curves_stay_apart(theme, vision):
    for roles in (KINDS, [f"series{i}" for i in range(SERIES)]):
        colours = {role: seen(THEMES[theme][role], vision) for role in roles}
        distances = {
            (a, b): float(deltaE_ciede2000(colours[a], colours[b]))
            for a, b in combinations(roles, 2)
        }
        assert {pair: d for pair, d in distances.items() if d < 8} == {}


@pytest.mark.parametrize("theme", THEMES.values(), ids=THEMES)
def test_text_has_the_contrast_that_wcag_asks_for(theme):
    pairs = [("ink", kind) for kind in KINDS if kind != "block"]
    pairs += [("on_block", "block"), ("muted", "card"), ("muted", "paper"), ("ink", "card")]
    for pair in pairs:
        dark, light = sorted(linear(theme[role]) @ [0.2126, 0.7152, 0.0722] for role in pair)
        assert (light + 0.05) / (dark + 0.05) >= 4.5, pair


def test_print_has_only_greys():
    assert all(c[1:3] == c[3:5] == c[5:] for c in THEMES["print"].values())
