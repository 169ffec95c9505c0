import warnings

import pytest
import torch


@pytest.fixture(autouse=True)
def _seeded_and_never_falling_back_unnoticed():
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*runs without optimisation")
        yield
