import pytest

from tests.support.devices import DEVICES
from tests.support.processes import isolated, patched


@pytest.fixture
def in_vllm():
    """Runs a function in a process of its own, so that patches do not leak into other tests."""
    return lambda function, *args: isolated(DEVICES[0], function, *args)


@pytest.fixture
def in_patched_vllm():
    return lambda function, *args: isolated(DEVICES[0], patched, function, *args)
