import pytest

from tests.support.devices import DEVICES, ROOT, isolate, open_device
from tests.support.processes import STARTED

isolate()

WITH_ENGINES = [ROOT / "tests" / folder for folder in ("cli", "plugin", "end_to_end")]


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
        if _repeats_an_engine_on_the_cpu(item):
            item.add_marker(pytest.mark.slow)
        if "shared_server" in item.fixturenames:
            device = item.callspec.params["device_type"]
            item.add_marker(pytest.mark.xdist_group(f"served-{device}"))


def pytest_sessionfinish(session):
    if hasattr(session.config, "workeroutput"):
        session.config.workeroutput["started"] = dict(STARTED)


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    STARTED.update(getattr(node, "workeroutput", {}).get("started", {}))


def pytest_terminal_summary(terminalreporter):
    if STARTED:
        terminalreporter.write_line("Started {engines} engines, in {processes} child processes.".format(**STARTED))


def _repeats_an_engine_on_the_cpu(item):
    """The CPU shares the stages with a card, and the tests without vLLM cover its own attention."""
    case = getattr(item, "callspec", None)
    if len(DEVICES) == 1 or case is None or case.params.get("device_type") != "cpu":
        return False
    if not any(map(item.path.is_relative_to, WITH_ENGINES)):
        return False
    kept = item.get_closest_marker("cpu_too")
    return kept is None or bool(kept.args and not any(word in case.id for word in kept.args))
