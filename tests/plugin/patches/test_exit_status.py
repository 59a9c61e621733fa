"""That a stop which was asked for gives 0 is seen in tests/plugin/platform/test_startup.py."""

import re

from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.server import Server, until


def test_a_server_whose_engine_is_killed_exits_with_1():
    with Server(DEVICES[0], "--enforce-eager", env=EAGER["env"]) as server:
        pid = int(re.search(r"EngineCore\w* pid=(\d+)", server.child.log)[1])
        (engine,) = (process for process in server.child.family() if process.pid == pid)
        engine.kill()
        until(lambda: not server.child.process.is_alive(), 60)
        assert server.child.process.exitcode == 1
        assert "its engine died" in server.child.log.splitlines()[-1]
