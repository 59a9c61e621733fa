"""Whatever goes wrong between a prefill server and a decode server must cost one request at most, and no block."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.end_to_end.test_nixl import CARD, EAGER, EXPIRED, assert_handed_over, taken
from tests.support.pairs import FOR_PREFILL, lend, nixl_server, running
from tests.support.processes import end
from tests.support.server import prompt, until

pytestmark = pytest.mark.xdist_group("nixl failures")


@pytest.fixture(scope="module")
def servers():
    started = [
        nixl_server(CARD, EAGER, role="kv_producer", kv_lease_duration=6),
        nixl_server(CARD, EAGER, role="kv_consumer", kv_lease_duration=6),
        nixl_server(CARD, f"{EAGER} --max-num-seqs 1", role="kv_consumer", policy="recompute", kv_lease_duration=6),
    ]
    with running(*started) as (prefill, failing, recomputing):
        yield prefill, failing, recomputing


def assert_only_that_request_suffers(servers, tokens, lent):
    _, failing, recomputing = servers
    assert failing.post(tokens, 4, kv_transfer_params=lent).status_code == 500
    recomputing.judge.assert_greedy(tokens, recomputing.tokens(tokens, 4, kv_transfer_params=lent), 4)
    for server in (failing, recomputing):
        server.assert_well()
        server.wait_until_idle()


def test_a_lease_that_has_ended(servers):
    prefill = servers[0]
    lent = lend(prefill, tokens := prompt(100, "late"))
    until(lambda: prefill.metric(EXPIRED) == 1, 30)
    prefill.wait_until_idle()
    assert_only_that_request_suffers(servers, tokens, lent)


def test_another_prompt_gets_none_of_the_blocks(servers):
    prefill, decode, _ = servers
    first, second = prompt(100, "first"), prompt(100, "second")
    lent = lend(prefill, first, count=20)
    before = taken(decode)
    decode.judge.assert_greedy(second, decode.tokens(second, 4, kv_transfer_params=lent), 4)
    decode.tokens(first, 1, kv_transfer_params=lent, cache_salt="another tenant")
    decode.judge.assert_greedy(first, decode.tokens(first, 4, kv_transfer_params=lent), 4)
    until(lambda: taken(decode) == before + 100, 20)


def test_a_refused_request_returns_its_blocks(servers):
    prefill, decode, _ = servers
    before = prefill.metric(EXPIRED)
    lent = lend(prefill, tokens := prompt(50))
    assert decode.post(tokens, 10**6, kv_transfer_params=lent).status_code == 400
    prefill.wait_until_idle()
    assert prefill.metric(EXPIRED) == before


def test_bad_parameters_and_a_reload_are_refused(servers):
    prefill, decode, _ = servers
    lent = lend(prefill, tokens := prompt(20))
    changes = [
        *({name: None} for name in lent if name.startswith("remote_") and "tokens" not in name),
        *({"remote_block_ids": ids} for ids in ([], [[]], [1, 2], [[-1, 2]], [[1], [2]], [[2**40, 1]])),
        {"remote_host": "a;b\n"},
        {"remote_port": 10**6},
        {"do_remote_decode": True},
    ]
    asked = [(decode, lent | change) for change in changes] + [(prefill, lent), (decode, FOR_PREFILL)]
    for server, params in asked:
        response = server.post(tokens, 1, kv_transfer_params=params)
        assert (response.status_code, "kv_transfer_params" in response.text) == (400, True), response.text
    refused = decode.http.post("/collective_rpc", json={"method": "reload_weights"})
    assert "keeps its weights" in refused.text
    assert_handed_over(prefill, decode, cache_salt="after")


def test_requests_that_share_a_loan_or_come_after_its_return(servers):
    prefill, decode, _ = servers
    before = prefill.metric(EXPIRED)
    lent = lend(prefill, tokens := prompt(60, "shared"))
    response = decode.post([tokens] * 6, 4, n=2, temperature=1, top_k=1, kv_transfer_params=lent)
    outputs = [choice["token_ids"] for choice in response.json()["choices"]]
    prefill.wait_until_idle()
    for output in (*outputs, decode.tokens(tokens, 4, kv_transfer_params=lent)):
        decode.judge.assert_greedy(tokens, output, 4)
    assert prefill.metric(EXPIRED) == before


def test_a_pause_waits_for_a_pull(servers):
    prefill, _, decode = servers
    engine = prefill.process_named("EngineCore")
    lent = lend(prefill, tokens := prompt(100, "paused"))
    engine.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(decode.tokens, tokens, 4, kv_transfer_params=lent)
        until(lambda: decode.metric("vllm:num_requests_waiting") == 1, 20)
        threading.Timer(0.5, engine.send_signal, [signal.SIGCONT]).start()
        decode.http.post("/pause?mode=keep").raise_for_status()
        decode.http.post("/resume").raise_for_status()
        decode.judge.assert_greedy(tokens, answer.result(), 4)
    decode.wait_until_idle()


def test_a_prefill_server_that_stalls_comes_back_and_dies(servers):
    prefill, decode, _ = servers
    engine = prefill.process_named("EngineCore")
    lent = lend(prefill, tokens := prompt(100, "stalled"))
    engine.send_signal(signal.SIGSTOP)
    assert_only_that_request_suffers(servers, tokens, lent)
    engine.send_signal(signal.SIGCONT)
    prefill.wait_until_idle()
    assert_handed_over(prefill, decode, cache_salt="back")

    lent = lend(prefill, tokens := prompt(100, "dead"))
    end(prefill.child.family())
    assert_only_that_request_suffers(servers, tokens, lent)
