"""Signals that reach the ranks of a server."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.server import Server, prompt, until


@pytest.mark.parametrize(
    ("sign", "layout"), [(signal.SIGTERM, "-pp 2"), pytest.param(signal.SIGINT, "-tp 2", marks=pytest.mark.slow)]
)
def test_the_ranks_finish_what_is_open(sign, layout):
    flags = f"--enforce-eager {layout} --shutdown-timeout 120"
    with Server(DEVICES[0], flags, env=EAGER["env"]) as server, ThreadPoolExecutor() as pool:
        answer = pool.submit(server.tokens, prompt(5), 300)
        until(lambda: server.metric("vllm:num_requests_running"), 60)
        os.killpg(server.child.process.pid, sign)
        server.judge.assert_greedy(prompt(5), answer.result(), 300)
        assert server.exit_status() == 0
        assert "Traceback" not in server.child.log


@pytest.mark.slow
def test_ctrl_c_with_no_time_to_drain_leaves_no_traceback():
    with (
        Server(DEVICES[0], "--enforce-eager -pp 2 --shutdown-timeout 0", env=EAGER["env"]) as server,
        ThreadPoolExecutor() as pool,
    ):
        answer = pool.submit(server.post, prompt(5), 500, n=8, temperature=1)
        until(lambda: server.metric("vllm:num_requests_running"), 60)
        os.killpg(server.child.process.pid, signal.SIGINT)
        assert "encountered an issue" not in answer.result().text  # it is aborted, or told of the stop
        until(lambda: not server.child.family(), 60)
        assert "Traceback" not in server.child.log


@pytest.mark.slow
def test_a_rank_that_alone_is_told_to_stop_does():
    env = {**EAGER["env"], "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # a forked one's signal wakes the front end too
    with Server(DEVICES[0], "--enforce-eager -tp 2 --shutdown-timeout 2", env=env) as server:
        server.process_named("Worker_TP1").terminate()
        assert server.exit_status() == 1
