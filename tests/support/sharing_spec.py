"""Seeded random specs that pass shared chains around, each with the same function in plain torch.

A part is its text and a maker, whose every call gives a function with fresh weights.
"""

import random
from functools import reduce

import torch

BLOCKS = """
block two(f, g) { f -> sin -> g }
block swapped(g, f) { g -> sin -> f }
block res(f, g) { residual(shortcut = g) { f } }
block own(f, g) {
  shared s = channel_scale(0.7) -> f
  shared t = s -> g
  swapped(t, s) -> s
}
block alternate(f, g, index) { (f if index % 2 == 0 else g) -> cos }
block staged(f, g) { stage s: 3 x alternate(f, g) }
block fan(f, g) {
  t: [f, g, identity]
  q: each { f }
  add(q[0], q[1] -> g, q[2], t[1])
}
block labels(f, g) {
  s: f -> cos
  t: g
  add(s, t -> f)
}
block loops(f, g) {
  for i in range(2) { down: f -> sin }
  for skip in reversed(down) { up: add(skip, g) }
}
block bodies(f, g) {
  stage s: 2 x residual {
    shared u = f -> channel_scale(0.6)
    shared v = u -> g
    two(v, u)
  }
}
"""


def _chain(*steps):
    return lambda x: reduce(lambda x, step: step(x), steps, x)


def _sum(*branches):
    return lambda x: sum(branch(x) for branch in branches)


def _same(x):
    return x


def _own(f, g, scale):
    s = _chain(scale(0.7), f())
    return _chain(s, g(), torch.sin, s, s)


def _fan(f, g, scale):
    second = _chain(g(), _sum(_chain(f(), g()), _same))
    return _sum(_chain(f(), f()), second, f())


def _loops(f, g, scale):
    return _chain(f(), torch.sin, _sum(_same, _chain(f(), torch.sin, _sum(_same, g()), g())))


def _body(f, g, scale):
    u = _chain(f(), scale(0.6))
    return _sum(_same, _chain(u, g(), torch.sin, u))


FORMS = {
    "({} -> {})": lambda f, g, _: _chain(f(), g()),
    "add({}, {})": lambda f, g, _: _sum(f(), g()),
    "two({}, {})": lambda f, g, _: _chain(f(), torch.sin, g()),
    "swapped({}, {})": lambda f, g, _: _chain(f(), torch.sin, g()),
    "res({}, {})": lambda f, g, _: _sum(f(), g()),
    "own({}, {})": _own,
    "staged({}, {})": lambda f, g, _: _chain(f(), torch.cos, g(), torch.cos, f(), torch.cos),
    "fan({}, {})": _fan,
    "labels({}, {})": lambda f, g, _: _chain(f(), torch.cos, _sum(_same, _chain(g(), f()))),
    "loops({}, {})": _loops,
    "bodies({}, {})": lambda *parts: _chain(_body(*parts), _body(*parts)),
}


def sharing_spec(seed):
    """The spec, its function, and the weights, which start at the same values in both."""
    rng, weights = random.Random(seed), []

    def scale(start):
        weights.append(weight := torch.full((2, 1, 1), start).double().requires_grad_())
        return lambda x: x * weight

    def part(depth):
        if not depth or rng.random() < 0.15:
            return rng.choice(leaves)
        (a, f), (b, g), form = part(depth - 1), part(depth - 1), rng.choice([*FORMS])
        return form.format(a, b), lambda: FORMS[form](f, g, scale)

    leaves = [("cos", lambda: torch.cos), ("channel_scale(0.9)", lambda: scale(0.9))]
    lines = ["input 2x2x2"]
    for place, name in enumerate(rng.sample(["s", "t", "q", "f", "g"], 4)):
        start = (place + 2) / 8
        text, make = part(1) if place > 1 else (f"channel_scale({start})", None)
        function = make() if make else scale(start)
        lines.append(f"shared {name} = {text}")
        leaves += [(name, lambda function=function: function)] * 2
    steps = [part(rng.randint(0, 2)) for _ in range(rng.randint(1, 2))]
    lines += [rng.choice(["", f"line{place}: "]) + text for place, (text, _) in enumerate(steps)]
    spec = BLOCKS + "network Sharing {\n" + "\n".join(lines) + "\n}\n"
    return spec, _chain(*[make() for _, make in steps]), weights
