import pytest

from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.server import Server, prompt


def test_an_error_on_a_rank_that_vllm_does_not_hear_ends_the_server():
    with Server(DEVICES[0], "--enforce-eager -tp 2", env=EAGER["env"]) as server:
        server.ask_workers("break_the_second_rank")
        assert server.http.post("/v1/completions", json={"prompt": prompt(5)}, timeout=60).status_code == 500
        assert server.exit_status() == 1


@pytest.mark.slow
def test_so_does_one_in_warm_up():
    flags = "--enforce-eager -tp 2 --worker-extension-cls tests.support.probe.BrokenSecondRank"
    with Server(DEVICES[0], flags, wait=False) as server:
        assert server.exit_status(120) == 1
        assert "the second rank is broken" in server.child.log
