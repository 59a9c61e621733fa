import pytest

from tests.support.devices import open_device


@pytest.fixture(scope="session")
def device(device_type):
    return open_device(device_type)


@pytest.fixture(scope="session")
def cpu():
    return open_device("cpu")


@pytest.fixture(scope="session")
def card():
    return open_device("hpu")
