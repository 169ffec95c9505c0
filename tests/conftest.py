import os

import pytest

# Test processes run side by side, and spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


def pytest_addoption(parser):
    parser.addoption("--refresh", action="store_true", help="rewrite golden files")


@pytest.fixture
def golden(request):
    """Compares text with a file, or rewrites the file under --refresh."""

    def compare(path, text):
        if request.config.getoption("--refresh"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

    return compare
