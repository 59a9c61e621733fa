"""That a stop which was asked for gives 0 is seen in tests/plugin/frontend/test_stopping.py."""

import pytest

from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.server import Server, run_api_server_module, run_vllm, until


@pytest.mark.parametrize("command", [run_api_server_module, pytest.param(run_vllm, marks=pytest.mark.slow)])
def test_a_server_whose_engine_is_killed_exits_with_1(command):
    with Server(DEVICES[0], "--enforce-eager", env=EAGER["env"], command=command) as server:
        server.process_named(r"EngineCore\w*").kill()
        until(lambda: not server.child.process.is_alive(), 60)
        assert server.child.process.exitcode == 1
        assert "its engine died" in server.child.log.splitlines()[-1]
