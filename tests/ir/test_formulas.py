"""The algebra against Python's exact numbers, and every shape rule on formulas."""

import random
from fractions import Fraction
from itertools import count

import pytest
from support.graphs import straight
from support.token_specs import without_token_ops

from archdsl.diagnostics import Fault
from archdsl.ir import terms
from archdsl.ir.formulas import functions as f
from archdsl.ir.formulas.facts import Facts, Formula
from archdsl.ir.formulas.forms import Forms
from archdsl.ir.ops import OPS
from archdsl.ir.shapes import Map

VARIABLES = {"a": 1, "b": 1, "c": 0, "r": None}
OPERATIONS = [
    (terms.add, lambda x, y: x + y),
    (terms.subtract, lambda x, y: x - y),
    (terms.multiply, lambda x, y: x * y),
    (terms.divide, lambda x, y: Fraction(x) / y),
    (f.floor_divide, lambda x, y: x // y),
    (f.modulo, lambda x, y: x % y),
    (lambda x, y: f.rounded("ceil", terms.divide(x, y)), lambda x, y: -(-x // y)),
    (lambda x, y: f.rounded("round", terms.divide(x, y)), lambda x, y: (2 * x + y) // (2 * y)),
    (lambda x, y: f.extreme("max", x, y), max),
    (lambda x, y: f.extreme("min", x, y), min),
    (lambda x, y: f.choice(f.less(x, y), x, 2), lambda x, y: x if x < y else 2),
    (lambda x, y: f.choice(f.equal(x, y), 3, y), lambda x, y: 3 if x == y else y),
    (lambda x, y: f.named("n", terms.add(x, y)), lambda x, y: x + y),
]


def random_term(rng, values, depth):
    if not depth:
        if rng.random() < 0.4:
            return (rng.choice([1, 2, 2, 3, 4, -1, Fraction(1, 2)]),) * 2
        name = rng.choice(list(VARIABLES))
        return terms.variable(name, VARIABLES[name]), values[name]
    on_terms, on_numbers = rng.choice(OPERATIONS)
    (a, x), (b, y) = (random_term(rng, values, d) for d in (depth - 1, rng.randrange(depth)))
    value = on_numbers(x, y)
    return on_terms(a, b), value


def test_simplifying_never_changes_a_value():
    rng, checked = random.Random(0), 0
    for _ in range(3000):
        values = {name: rng.randint(1, 9) for name in "abc"} | {
            "r": Fraction(rng.randint(-9, 9), 4)
        }
        try:
            term, value = random_term(rng, values, rng.randint(1, 4))
        except ZeroDivisionError:
            continue
        checked += 1
        assert f.substituted(term, values) == f.substituted(f.expanded(term), values) == value, term
        least, most = terms.bounds_of(term) or (value, value)
        assert least <= value <= most, term
        assert value == int(value) or not terms.is_whole(term), term
    assert checked > 2000


def test_a_branch_on_a_formula_becomes_a_condition():
    facts, width = Facts({}, count()), terms.variable("width", 1)
    size = Formula(6, width, facts)
    assert size > 0 and 2 * size % 2 == 0 and not facts.conditions
    assert size > 4 and list(facts.conditions) == [f.less(4, width)]
    assert len(range(size)) == 6 and facts.pins == {"width"}


ON_ONE_MAP = [n for n, op in OPS.items() if Map in op.takes and not (op.operands or op.branches)]
NUMBERS = (0, 1, 2, 3, 4, 0.5, True)
CANDIDATES = {"over": ("rows", "positions"), "pattern": ("c h w -> (c h) w", "b c h w -> b w h c")}


@pytest.mark.parametrize("name", without_token_ops(ON_ONE_MAP))
def test_a_shape_rule_gives_a_formula_that_holds_at_other_sizes(name):
    """It would not if the rule chose its result by branching on a side."""
    rng, compared = random.Random(name), 0
    for _ in range(60):
        options = {
            key: rng.choice(
                [c for c in CANDIDATES.get(key, NUMBERS) if o.kind.convert(c) is not None]
            )
            for key, o in OPS[name].options.items()
            if o.default is None or key in ("ceil", "stride", "padding", "groups")
        }
        shapes = [Map.of(4, [rng.randint(1, 8), rng.randint(1, 8)]) for _ in range(2)]
        try:
            first, other = (straight(shape, OPS[name].of(options)).root for shape in shapes)
        except Fault:
            continue
        sizes = dict(zip((".channels", "~.rows", "~.columns"), shapes[1], strict=True))
        axes = Forms(first).form(first.derivation).outputs[0].axes
        assert tuple(f.substituted(axis, sizes) for axis in axes) == other.shapes[other.outputs[0]]
        compared += 1
    assert compared or OPS[name].category == "capsule" or name == "reshape"
