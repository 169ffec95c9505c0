import random

import pytest

import archdsl
from archdsl.analysis.fit import parse_budget


def toy(start, width="n", condition="true"):
    return archdsl.parse(
        f'network N(n = {start}) {{\n input 4\n require {condition}, "not this n"\n'
        f" linear({width}) -> linear({width})\n}}"
    )


def test_the_multiplicative_alpha_that_matches_additive_270_is_the_papers_27():
    budget = archdsl.load("pyramidnet_a270").params
    net = archdsl.load("pyramidnet_mul_a8")
    found = net.fit("alpha", params=budget)
    assert round(found["value"]) == 27 and abs(found["miss"]) < budget / 1000
    assert net.set(alpha=found["value"]).params == found["params"]
    assert 27 in [row["alpha"] for row in found.rows]


def test_depths_that_do_not_compile_are_stepped_over():
    net = archdsl.load("resnet20")
    assert net.fit("depth", params="1.7M")["value"] == 110
    assert net.fit("depth", params="1.7M", at_most=True)["value"] == 104
    assert net.set(depth=110).fit("depth", macs=net.macs)["value"] == 20


@pytest.mark.parametrize(
    ("start", "width", "condition", "values"),
    [
        (10, "n", "n <= 300", range(1, 301)),
        (20, "n", "n % 6 == 2", range(2, 600, 6)),
        (768, "n", "n % 256 == 0", range(256, 4097, 256)),
        (500, "n", "n % 100 == 0", range(100, 3001, 100)),
        (16, "1024 / n", "n == round(n)", [2**k for k in range(11)]),
        (1, "8 * n", "true", [k / 8 for k in range(1, 200)]),
        (0.5, "ceil(100 * n)", "n <= 1", [k / 100 for k in range(1, 101)]),
        (5, "200 - n", "n >= 0", range(200)),
        (-50, "100 + n", "true", range(-99, 200)),
    ],
)
def test_the_search_agrees_with_trying_every_value(start, width, condition, values):
    net, rng = toy(start, width, condition), random.Random(1)
    counts = [net.set(n=value).params for value in values]
    budgets = [min(counts), max(counts)]
    budgets += [round(min(counts) * (max(counts) / min(counts)) ** rng.random()) for _ in range(2)]
    for budget in budgets:
        assert abs(net.fit("n", params=budget)["miss"]) == min(abs(c - budget) for c in counts)
        under = net.fit("n", params=budget, at_most=True)
        assert under["params"] == max(c for c in counts if c <= budget)


def test_steps_and_ranges():
    net = toy(10)
    assert net.fit("n", params=net.set(n=37).params, step=8)["value"] == 40
    assert net.fit("n", params=net.set(n=37).params, within=(30, 50))["value"] == 37
    assert net.fit("n", params=1e6, within=(1, 50), at_most=True)["value"] == 50
    fine = toy(0.5, "round(1000 * n)")
    assert fine.fit("n", params=fine.set(n=0.7).params, within=(0.3, 0.7))["value"] == 0.7


def test_the_input_keeps_its_channels_and_proportions():
    net = archdsl.load("resnet20", input=(1, 32, 64))
    assert net.fit("input", macs=net.set(input=(1, 48, 96)).macs)["value"] == "1x48x96"


@pytest.mark.parametrize(
    ("net", "options", "message"),
    [
        (toy(10), {"params": 3}, "out of reach: the nearest found is 7, with `n = 1`"),
        (toy(10), {"params": 3, "at_most": True}, "out of reach"),
        (toy(10, condition="n < 20"), {"macs": "1G"}, "`n = 19`\n  hint: beyond it: not this n"),
        (toy(10), {"params": "1M", "within": (1, 50)}, "`n = 50`\n  hint: widen the range"),
        (toy(10, "7"), {"params": "1M"}, "every `n` that was tried gives 91"),
        (toy(10, condition="n < 20"), {"params": 9, "within": (30, 40)}, "no value of `n`"),
        (toy("[1]", "7"), {"params": 9}, "no argument `n` that holds a number"),
        (toy(10), {}, "needs one budget"),
        (toy(10), {"params": 9, "macs": 9}, "needs one budget"),
        (toy(10), {"params": "many"}, "such as 28.5M"),
        (toy(10), {"params": -5}, "at least 1"),
        (toy(10), {"params": 9, "step": 0}, "above 0"),
        (toy(10), {"params": 9, "within": (5, 1)}, "is empty"),
        (toy(10), {"params": 9, "within": 5}, "a pair"),
    ],
)
def test_what_cannot_be_fitted_says_why(net, options, message):
    with pytest.raises(archdsl.ArchError, match=message):
        net.fit("n", **options)


def test_budgets():
    texts = ["28.5M", "28.5 m", "4G", "4B", "270k", "1e9", "25,557,032", "1_000", "12"]
    counts = [28_500_000] * 2 + [4 * 10**9] * 2 + [270_000, 10**9, 25_557_032, 1000, 12]
    assert [parse_budget(text) for text in texts] == counts
    assert {parse_budget(text) for text in ("resnet50", "2,5M", "4X", "", "1e999")} == {None}
