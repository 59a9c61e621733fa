"""Signals to a server with no flag for them. tests/plugin/worker/test_signals.py has those that reach its ranks."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.server import Server, prompt, until

slow = pytest.mark.slow
SEVERAL = pytest.param("--data-parallel-size 2", marks=slow, id="several front ends")


def open_stream(server, count):
    body = {"prompt": prompt(5), "max_tokens": count, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    request = server.http.build_request("POST", "/v1/completions", json={**body, "stream": True})
    lines = server.http.send(request, stream=True).iter_lines()
    return (json.loads(line[6:]) for line in lines if line.startswith("data: {"))


def engines_of(server):
    return [process for process in server.child.family() if "EngineCor" in process.name()]


@pytest.mark.parametrize("flags", ["", SEVERAL])
@pytest.mark.parametrize("send", [os.killpg, pytest.param(os.kill, marks=slow)])
def test_open_requests_finish_and_new_ones_are_turned_away(flags, send):
    with Server(DEVICES[0], f"--enforce-eager {flags}", env=EAGER["env"]) as server, ThreadPoolExecutor() as pool:
        beams = pool.submit(server.complete, prompt(5), 60, use_beam_search=True, n=2)  # a request for each token
        until(lambda: server.metric("vllm:generation_tokens_total"), 60)
        events = open_stream(server, 300)
        first = next(events)
        send(server.child.process.pid, signal.SIGTERM)
        until(lambda: not server.healthy(), 30)
        tokens = [token for event in (first, *events) for token in event["choices"][0]["token_ids"]]
        server.judge.assert_greedy(prompt(5), tokens, 300)
        assert (beams.result()["finish_reason"], len(beams.result()["token_ids"])) == ("length", 60)
        assert server.exit_status() == 0
        assert "Traceback" not in server.child.log


@pytest.mark.parametrize(
    ("flags", "signals"),
    [("", 2), pytest.param("--shutdown-timeout 1", 1, marks=slow), pytest.param("-dp 2", 2, marks=slow)],
)
def test_a_second_signal_or_the_time_ends_them(flags, signals):
    with Server(DEVICES[0], f"--enforce-eager {flags}", env=EAGER["env"]) as server:
        events = open_stream(server, 500)
        next(events)
        engines = engines_of(server)
        for engine in engines:
            engine.suspend()  # so that the stream cannot finish
        for _ in range(signals):
            os.kill(server.child.process.pid, signal.SIGTERM)
            until(lambda: "Stopping." in server.child.log, 30)
            time.sleep(0.5)
        *_, last = events
        assert last["error"]["message"] == "The server is shutting down."
        for engine in filter(psutil.Process.is_running, engines):
            engine.resume()
        assert server.exit_status() == 0
