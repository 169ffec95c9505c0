"""Reads an SVG figure back and finds what overlaps, and makes specs with arbitrary wiring."""

import random
import re
import xml.etree.ElementTree as ET
from collections import defaultdict
from itertools import pairwise

from archdsl.backends.figure.marks import text_width
from archdsl.backends.figure.themes import THEMES

SLACK = 0.3
CELL = 80


def elements(svg, tag):
    return list(ET.fromstring(svg).iter(f"{{http://www.w3.org/2000/svg}}{tag}"))


def texts(svg):
    return [element.text or "" for element in elements(svg, "text")]


def size(svg):
    return tuple(float(ET.fromstring(svg).get(side)) for side in ("width", "height"))


def _text_extent(element):
    x, y, em = (float(element.get(name)) for name in ("x", "y", "font-size"))
    width = text_width(element.text or "", em, element.get("font-weight") == "bold")
    left = x - width * {None: 0, "middle": 0.5, "end": 1}[element.get("text-anchor")]
    return (left, y - 0.73 * em, left + width, y + 0.2 * em)


def _rect_extent(element):
    x, y, width, height = (float(element.get(name, 0)) for name in ("x", "y", "width", "height"))
    return (x, y, x + width, y + height)


def _meet(a, b):
    return (
        a[0] + SLACK < b[2] and b[0] + SLACK < a[2] and a[1] + SLACK < b[3] and b[1] + SLACK < a[3]
    )


def _holds(a, b):
    return all(a[i] - SLACK <= b[i] and b[i + 2] <= a[i + 2] + SLACK for i in (0, 1))


def faults(svg):
    """In a figure of the light theme: what is clipped, overlaps, or has a wire through it."""
    theme = THEMES["light"]
    items = [("text", _text_extent(e), e.text) for e in elements(svg, "text") if e.text]
    for element in elements(svg, "rect")[1:]:
        backdrop = element.get("stroke") == theme["edge"] and element.get("data-key") is None
        items.append(
            ("backdrop" if backdrop else "box", _rect_extent(element), element.get("fill"))
        )
    for element in elements(svg, "path"):
        if element.get("stroke") == theme["wire"]:
            points = [
                tuple(map(float, p)) for p in re.findall(r"(-?[\d.]+),(-?[\d.]+)", element.get("d"))
            ]
            for (x, y), (u, v) in pairwise(points):
                items.append(("wire", (min(x, u), min(y, v), max(x, u), max(y, v)), None))
    page = (0, 0, *size(svg))
    found = [("clipped", item) for item in items if not _holds(page, item[1])]
    grid = defaultdict(list)
    for item in items:
        left, top, right, bottom = (int(side // CELL) for side in item[1])
        for cell in ((x, y) for x in range(left, right + 1) for y in range(top, bottom + 1)):
            found += [(other, item) for other in grid[cell] if _collide(other, item)]
            grid[cell].append(item)
    return found


def _collide(first, second):
    if not _meet(first[1], second[1]):
        return False
    (kind, a, _), (other, b, _) = sorted([first, second], key=lambda item: item[0])
    if other == "wire":
        return kind in ("box", "text")
    if other == "text":
        return kind == "text" or not _holds(a, b)
    return not (_holds(a, b) or _holds(b, a))


def tangled_spec(seed, most=14):
    """Any acyclic wiring, with several inputs and outputs, labelled or not."""
    rng = random.Random(seed)
    lines, names = ["input 4x8x8", "start: conv(4, 1)"], ["start"]
    for i in range(rng.randint(0, 2)):
        lines.append(f"input extra{i}: 4x8x8")
        names.append(f"extra{i}")

    def branch(depth):
        start = rng.choice([*names[-3:], *names, "identity", "identity"])
        steps = [
            rng.choice(["conv(4, 3)", "bn", "relu", "basic(4)"]) for _ in range(rng.randint(0, 3))
        ]
        return " -> ".join(
            [start, *steps, *[merge(depth + 1)] * (depth < 2 and rng.random() < 0.2)]
        )

    def merge(depth):
        if depth > 2:
            return "relu"
        branches = ", ".join(branch(depth) for _ in range(rng.choice([2, 2, 2, 3, 5])))
        return rng.choice([f"add({branches})", f"concat({branches}) -> conv(4, 1)"])

    for i in range(rng.randint(1, most)):
        chain = merge(0) if rng.random() < 0.6 else branch(2)
        if rng.random() < 0.7:
            lines.append(f"t{i}: {chain}")
            names.append(f"t{i}")
        else:
            lines.append(chain)
    outputs = {"last", *rng.sample(names, min(len(names), rng.randint(0, 3)))}
    lines += ["last: relu", f"output {', '.join(sorted(outputs))}"]
    return "network Tangle {\n" + "\n".join(lines) + "\n}\n"
