import pytest

from tests.support.devices import DEVICES, isolate, open_device

isolate()


@pytest.fixture(scope="session", params=DEVICES)
def device_type(request):
    """ "cpu", or "hpu": the stand-in, unless `make test DEVICE=hpu` asked for a real card."""
    return request.param


@pytest.fixture(scope="session")
def device(device_type):
    return open_device(device_type)


@pytest.fixture(scope="session")
def cpu():
    return open_device("cpu")


@pytest.fixture(scope="session")
def card():
    return open_device("hpu")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a server go to the same process, one after the other."""
    for item in items:
        if "shared_server" in item.fixturenames:
            device = item.callspec.params["device_type"]
            item.add_marker(pytest.mark.xdist_group(f"served-{device}"))
