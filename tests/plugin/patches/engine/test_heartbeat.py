import queue
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

from tests.support.devices import DEVICES, needs_standin
from tests.support.offline import EAGER
from tests.support.server import Server, prompt, until

QUICK = {"VLLM_GAUDI_STALL_SECONDS": "2"}


def test_health_fails_while_the_engine_is_stopped_and_recovers():
    with Server(DEVICES[0], "--enforce-eager", env={**EAGER["env"], **QUICK}) as server, ThreadPoolExecutor() as pool:
        server.assert_well()
        engine = server.process_named(r"EngineCore\w*")
        engine.suspend()
        answer = pool.submit(server.tokens, prompt(5), 4)
        try:
            until(lambda: server.http.get("/health").status_code == 503, 30)
        finally:
            engine.resume()
        server.judge.assert_greedy(prompt(5), answer.result(), 4)
        until(server.healthy, 30)


@needs_standin
def test_health_fails_when_a_step_hangs_on_a_warm_card():
    with Server("hpu", "--enforce-eager --max-model-len 64", env=QUICK) as server, ThreadPoolExecutor() as pool:
        server.ask_workers("hang_in_the_next_step")
        pool.submit(server.post, prompt(5), 4)
        try:
            until(lambda: server.http.get("/health").status_code == 503, 30)
        finally:
            server.child.__exit__()


def waits():
    from vllm_gaudi.plugin.patches.engine.heartbeat import seconds_without_a_step

    state = SimpleNamespace(finished_steps=0, has_work=False, now=0)
    state.has_unfinished_requests = lambda: state.has_work
    looks = seconds_without_a_step(SimpleNamespace(scheduler=state, input_queue=queue.Queue()))
    seen = []
    with mock.patch("time.monotonic", lambda: state.now):
        for state.has_work, state.finished_steps in (
            (False, 0),
            (False, 0),
            (True, 0),
            (True, 0),
            (True, 1),
            (True, 1),
        ):
            state.now += 10
            seen.append(next(looks))
    return seen


def test_only_time_in_which_work_waits_for_a_step_counts(in_vllm):
    assert in_vllm(waits) == [0, 0, 10, 20, 0, 10]
