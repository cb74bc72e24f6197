import os
import warnings

import pytest
import torch

from tinycore_torch import FallbackWarning, partition

os.environ.setdefault("SPEC", "1")
pytest.register_assert_rewrite("eager")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in `make test-full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(autouse=True)
def _fresh_start():
    """A fallback would give the right result too, so one that a test does not expect fails it."""
    torch.compiler.reset()
    torch.manual_seed(0)
    partition._warned.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        yield
