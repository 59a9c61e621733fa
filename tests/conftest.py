import pytest

from tests.support.devices import DEVICES, isolate

isolate()


@pytest.fixture(scope="session", params=DEVICES)
def device_type(request):
    """"cpu", or "hpu": the stand-in, unless `make test DEVICE=hpu` asked for a real card."""
    return request.param


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests of one file and device share a server or a compiled model, so they go to the same process."""
    for item in items:
        device = item.callspec.params.get("device_type", "") if hasattr(item, "callspec") else ""
        item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{device}"))
