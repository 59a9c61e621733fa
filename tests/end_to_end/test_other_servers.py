"""Faults that need a server with flags of its own. Those that are not about compiling run eagerly, to start sooner."""

import pytest

from tests.support.devices import DEVICES
from tests.support.server import Server, prompt, together

QUICK = "--enforce-eager --max-num-batched-tokens 32 --no-enable-prefix-caching"
NO_WARMUP = {"VLLM_SKIP_WARMUP": "1"}


def test_without_delay_prefix_cache_or_warm_up(device_type):
    with Server(device_type, f"{QUICK} --no-async-scheduling --num-gpu-blocks-override 40", env=NO_WARMUP) as server:
        server.assert_right([(prompt(length), 6) for length in (1, 200, 9)])  # fresh memory, never warmed
        server.assert_right([(prompt(3, seed), 150) for seed in range(8)])
        assert server.metric("vllm:num_preemptions_total") > 0

        server.assert_right([(prompt(1 + 7 * n % 60, n), 1 + n % 9) for n in range(30)])  # scatters the free blocks
        server.assert_right([(prompt(4), 40), (prompt(5), 40), (prompt(400), 4)])


def test_cancels_and_preemption_with_two_rows(device_type):
    with Server(device_type, f"{QUICK} --max-num-seqs 2 --num-gpu-blocks-override 33", env=NO_WARMUP) as server:
        server.assert_right([(prompt(220, seed), 80) for seed in range(3)], streamed=True)
        assert server.metric("vllm:num_preemptions_total") > 0

        # Hanging up at once catches a request in the queue or in mid-prefill.
        leave = [None if number in (5, 15) else number % 2 for number in range(20)]
        outputs = together(lambda n: server.stream(prompt(100, n), 30, leave_after=leave[n]), range(20))
        for number in (5, 15):
            server.judge.assert_greedy(prompt(100, number), outputs[number], 30)
        server.wait_until_idle()
        server.assert_well()


@pytest.mark.slow
def test_more_block_references_than_blocks_at_block_size_128(device_type):
    flags = "--block-size 128 --max-model-len 4096 --max-num-seqs 64 --max-num-batched-tokens 256"
    flags += " --num-gpu-blocks-override 300 --enable-prompt-tokens-details"
    with Server(device_type, flags, env={"STANDIN_MEMORY_GIB": "0.5"}) as server:
        for length in (127, 128, 129, 256, 257):
            server.assert_right([(prompt(length), 3)])
            answer = server.post(prompt(length), 3).json()
            server.judge.assert_greedy(prompt(length), answer["choices"][0]["token_ids"], 3)
            assert (answer["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0) == (length - 1) // 128 * 128

        jobs = [prompt(2000) + prompt(1 + number % 4, "own") for number in range(64)]
        server.tokens(jobs[0], 1)
        outputs = together(lambda tokens: server.tokens(tokens, 24), jobs)
        assert outputs == outputs[:4] * 16
        for tokens, output in zip(jobs[:4], outputs, strict=False):
            server.judge.assert_greedy(tokens, output, 24)
        server.assert_nothing_compiled()


def test_the_longest_context_that_fits_is_found_and_served(device_type):
    flags = f"--max-model-len auto --kv-cache-memory-bytes {20 * 16 * 1024}"  # 20 blocks
    with Server(device_type, flags) as server:
        length = server.http.get("/v1/models").json()["data"][0]["max_model_len"]
        assert 19 * 16 <= length <= 20 * 16
        server.assert_right([(prompt(length - 20), 4), (prompt(9), 4)])
        assert server.post(prompt(length), 1).status_code == 400
        server.assert_nothing_compiled()


@pytest.mark.slow
def test_the_same_beside_state_layers():
    with Server(DEVICES[0], f"--max-model-len auto --kv-cache-memory-bytes {20 * 16 * 512}", "qwen3_next") as server:
        assert server.http.get("/v1/models").json()["data"][0]["max_model_len"] <= 20 * 16
        server.assert_right([(prompt(200), 4), (prompt(9), 4)])
        assert "little room for snapshots" in server.child.log


ALWAYS = {(64, 1, True), (129, 3, True)}


@pytest.mark.parametrize(
    ("length", "rows", "eager"),
    [
        pytest.param(length, rows, eager, marks=() if (length, rows, eager) in ALWAYS else pytest.mark.slow)
        for length in (64, 128, 129)
        for rows in (1, 3)
        for eager in (True, False)
    ],
)
def test_small_limits(device_type, length, rows, eager):
    flags = f"--block-size 128 --max-model-len {length} --max-num-seqs {rows} {'--enforce-eager' * eager}"
    with Server(device_type, flags) as server:
        server.assert_right([(prompt(length - 4, seed), 4) for seed in range(3)])
        if not eager:
            server.assert_nothing_compiled()
