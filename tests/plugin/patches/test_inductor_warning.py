from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.processes import Child


def make_config(folder):
    from vllm import EngineArgs

    EngineArgs(folder).create_engine_config()


def test_the_log_does_not_blame_the_user():
    with Child(DEVICES[0], make_config, tiny("llama")[0]) as child:
        child.result()
        assert "Asynchronous scheduling" in child.log or "Chunked prefill" in child.log
        assert "Inductor" not in child.log
