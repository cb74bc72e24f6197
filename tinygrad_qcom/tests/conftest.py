import os
import shutil

import pytest

os.environ.setdefault("SPEC", "1")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in `make test-full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture(scope="session")
def needs():
    """Skips, or in CI fails, unless something from a system package is present."""

    def check(present, package):
        if not present:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {package}")

    return check


@pytest.fixture(scope="session")
def qemu(needs):
    needs(shutil.which("qemu-hexagon"), "qemu-user")
