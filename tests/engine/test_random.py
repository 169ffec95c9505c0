"""The default module and the optimised copy against plain, on random networks."""

import pytest
from support.engine_cases import check, spec

import archdsl
from archdsl.ir.ops import OPS

SEEDS = range(40)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_network(seed):
    assert check(seed).total() == 4


def test_the_networks_have_every_operation():
    used = {op for seed in range(400) for _, op in archdsl.parse(spec(seed)).graph.nodes("op")}
    assert used >= set(OPS)
