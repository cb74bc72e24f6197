import os

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in `make test-full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(scope="session")
def nvidia_tools():
    """The path of ptxas."""
    from tinygrad_nv.compiler.tools import find_tool

    if not (find_tool("ptxas") and find_tool("nvdisasm")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("needs nvidia-cuda-nvcc and nvidia-cuda-nvdisasm")
    return find_tool("ptxas")
