import pytest
from support.references import randomise
from support.weights import Reference, X


@pytest.fixture(scope="session")
def reference():
    return randomise(Reference(), X)


@pytest.fixture
def state(reference):
    return dict(reference.state_dict())
