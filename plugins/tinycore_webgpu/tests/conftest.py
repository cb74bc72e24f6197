import os

import pytest

os.environ.setdefault("SPEC", "1")

from tinycore import Context, Device
from tinycore.backend import DeviceError


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, as in `make test-full`")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--slow"):
        items[:] = [item for item in items if "slow" not in item.keywords]


@pytest.fixture
def device():
    """The best adapter as the default device, held to the limits that all adapters have."""
    name = "WEBGPU::baseline"
    try:
        opened = Device[name]
    except DeviceError as error:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop(f"needs the system package mesa-vulkan-drivers: {error}")
    with Context(DEV=name):
        yield opened
