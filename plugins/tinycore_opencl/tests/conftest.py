import os

import pytest

os.environ.setdefault("SPEC", "1")

from tinycore import Context, Device


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in `make test-full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture
def driver():
    """The first OpenCL device, as the default."""
    if "CL" not in Device.get_available_devices():
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("needs pocl-opencl-icd")
    with Context(DEV="CL"):
        yield Device["CL"]
