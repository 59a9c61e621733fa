"""A prompt that one server has computed must give, on another, what transformers gives. NIXL runs over loopback TCP."""

import base64
import io
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from tests.support.adapters import mixed_adapters
from tests.support.devices import DEVICES, ROOT
from tests.support.families import flags_of
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.pairs import FOR_PREFILL, Routed, lend, nixl_server, running
from tests.support.processes import end, session_members
from tests.support.server import BASE_FLAGS, Client, free_port, prompt, together, until
from tests.support.soak import Traffic, soak
from tests.support.speculation import NGRAMS, as_flag
from tests.support.vision import tiny_vision

slow = pytest.mark.slow
CARD = DEVICES[-1]
EAGER = "--enforce-eager"
SMALL_CACHE = "--max-model-len 500 --max-num-batched-tokens 100 --num-gpu-blocks-override 60"
PROMPTS = [prompt(length) for length in (1, 16, 40, 333)] + [prompt(333)[:200] + prompt(9)]
FAILED = "vllm:nixl_num_failed_transfers_total"
EXPIRED = "vllm:nixl_num_kv_expired_reqs_total"


def taken(decode):
    return decode.metric("vllm:external_prefix_cache_hits_total")


def assert_handed_over(prefill, decode, judge=None, **options):
    routed = Routed(prefill, decode)
    before = taken(decode)
    for tokens in PROMPTS:
        choice = routed.complete(tokens, 6, logprobs=0, **options)
        expected = (judge or decode.judge).logprobs(tokens, choice["token_ids"])[len(tokens) - 1 :]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-3)
    until(lambda: taken(decode) - before >= sum(map(len, PROMPTS)) - 192, 20)
    routed.wait_until_idle()


def test_a_compiled_server_in_both_roles_beside_one_on_the_cpu():
    with running(nixl_server(CARD, SMALL_CACHE), nixl_server(DEVICES[0], EAGER)) as (compiled, other):
        assert_handed_over(compiled, other)
        assert_handed_over(other, compiled, cache_salt="again")
        assert compiled.metric("vllm:nixl_bytes_transferred_sum") > 0
        assert compiled.metric(EXPIRED) == other.metric(EXPIRED) == 0

        routed = Routed(other, compiled)
        output, scores = routed.echoed(PROMPTS[2], 2, logprobs=0)  # which must compute the prompt itself
        assert scores == pytest.approx(other.judge.logprobs(PROMPTS[2], output), abs=1e-3)
        routed.assert_right([(prompt(150, number), 200) for number in range(4)])
        assert compiled.metric("vllm:num_preemptions_total") > 0
        assert other.metric(EXPIRED) == 0
        soak(routed, 60, 0, Traffic({None: other.judge}))
        assert compiled.metric(FAILED) == 0
        compiled.assert_nothing_compiled()


def pair_of(model, prefill_flags, decode_flags):
    prefill = nixl_server(CARD, f"{EAGER} {prefill_flags}", model, role="kv_producer")
    return running(prefill, nixl_server(CARD, f"{EAGER} {decode_flags}", model, role="kv_consumer"))


@pytest.mark.parametrize(
    ("name", "prefill_flags", "decode_flags"),
    [
        ("llama", "", "-tp 2"),
        pytest.param("llama", "-tp 2", "", marks=slow),
        pytest.param("llama", "-tp 2", "-tp 4", marks=slow),
        pytest.param("llama", "--no-async-scheduling --no-enable-prefix-caching", as_flag(NGRAMS), marks=slow),
        pytest.param("deepseek_v2", "-tp 2", "-dp 2", marks=slow),
        pytest.param("glm5", "", "", marks=slow),
        pytest.param("gemma3", "", "", marks=slow),
        pytest.param("gemma4_e4b", "", "-tp 2", marks=slow),
    ],
)
def test_other_caches_and_layouts(name, prefill_flags, decode_flags):
    text = " --language-model-only" * bool(flags_of(name))
    with pair_of(name, prefill_flags + text, decode_flags + text) as servers:
        assert_handed_over(*servers)


@slow
@pytest.mark.parametrize("flags", ["--kv-cache-dtype fp8", "--dtype bfloat16"])
def test_a_narrow_cache_gives_what_a_hit_of_its_own_gives(flags):
    tokens = prompt(321)
    with pair_of("llama", flags, flags) as (prefill, decode):
        found = Routed(prefill, decode).complete(tokens, 6, logprobs=0)
        assert found == prefill.complete(tokens, 6, logprobs=0)
        until(lambda: taken(decode) == len(tokens), 20)


@slow
def test_with_a_drafter():
    own = head("eagle")
    with pair_of((own.folder, own.judge), as_flag(own.asked), as_flag(own.asked)) as servers:
        assert_handed_over(*servers)


@slow
def test_with_an_adapter():
    path, adapted = mixed_adapters(tiny("llama")[1])[0]
    flags = f"--enable-lora --lora-modules a={path}"
    with pair_of("llama", flags, flags) as servers:
        assert_handed_over(*servers, adapted, model="a")


@slow
@pytest.mark.parametrize(
    ("flags", "message"), [("--kv-cache-dtype fp8", "of torch.float8_e4m3fn"), ("--block-size 32", "its --block-size")]
)
def test_servers_that_differ_refuse_each_other(flags, message):
    with pair_of("llama", flags, "") as (prefill, decode):
        assert Routed(prefill, decode).post(prompt(10), 4).status_code == 500
        assert message in decode.child.log
        decode.assert_well()


@slow
def test_with_images():
    model = tiny_vision("smolvlm")
    with pair_of(model, "", "") as (prefill, decode):

        def chat(server, seed, **options):
            content = [{"type": "image_url", "image_url": {"url": data_url(seed)}}, {"type": "text", "text": "What?"}]
            body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "logprobs": True}
            answer = server.http.post("/v1/chat/completions", json={**body, "max_tokens": 4, **options}).json()
            return answer, [each["logprob"] for each in answer["choices"][0]["logprobs"]["content"]]

        answer, expected = chat(prefill, 0, kv_transfer_params=FOR_PREFILL)
        lent = answer["kv_transfer_params"]
        assert chat(decode, 1, kv_transfer_params=lent)[1] == pytest.approx(chat(prefill, 1)[1], abs=1e-3)
        assert taken(decode) == 0
        assert chat(decode, 0, kv_transfer_params=lent)[1] == pytest.approx(expected, abs=1e-3)
        until(lambda: taken(decode) > 0, 20)


def data_url(seed):
    pixels = np.random.default_rng(seed).integers(0, 256, (40, 40, 3), np.uint8)
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@slow
def test_servers_that_have_lent_each_other_their_caches_go_on_and_stay_healthy():
    flags = f"{EAGER} --max-model-len 500 --num-gpu-blocks-override 40"
    impatient = {"VLLM_GAUDI_STALL_SECONDS": "4", "VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS": "4"}
    with running(*(nixl_server(CARD, flags, env=impatient, kv_lease_duration=3) for _ in range(2))) as servers:
        prompts = [prompt(400, seed) for seed in range(2)]
        lent = together(lambda side: lend(servers[side], prompts[side]), range(2))
        with ThreadPoolExecutor() as pool:
            answers = [
                pool.submit(servers[1 - side].tokens, prompts[side], 4, kv_transfer_params=lent[side])
                for side in range(2)
            ]
            while not all(answer.done() for answer in answers):
                assert all(server.healthy() for server in servers)
        for tokens, answer in zip(prompts, answers, strict=True):
            servers[0].judge.assert_greedy(tokens, answer.result(), 4)


@slow
def test_a_more_important_request_that_needs_the_blocks_of_a_loaded_one():
    flags = "--max-model-len 500 --num-gpu-blocks-override 40 --scheduling-policy priority"
    with pair_of("llama", "", flags) as (prefill, decode), ThreadPoolExecutor() as pool:
        engine = prefill.process_named("EngineCore")
        lent = lend(prefill, tokens := prompt(400))
        engine.send_signal(signal.SIGSTOP)
        answers = [pool.submit(decode.tokens, tokens, 4, kv_transfer_params=lent, priority=1)]
        until(lambda: decode.metric("vllm:num_requests_waiting") == 1, 20)
        answers.append(pool.submit(decode.tokens, prompt(401), 4, priority=0))
        until(lambda: decode.metric("vllm:num_requests_waiting") == 2, 20)
        engine.send_signal(signal.SIGCONT)
        assert [len(answer.result(30)) for answer in answers] == [4, 4]


@slow
def test_a_prefill_server_that_preempts():
    with pair_of("llama", "--max-model-len 500 --num-gpu-blocks-override 40", "") as (prefill, decode):
        routed = Routed(prefill, decode)
        routed.assert_right([(prompt(300 + number), 4) for number in range(16)])
        soak(routed, 300, 1, Traffic({None: decode.judge}))
        assert decode.metric(FAILED) == 0


@pytest.mark.parametrize(
    ("name", "flags", "extra", "message"),
    [
        ("granite4", "", {}, "NixlConnector with state layers"),
        pytest.param("llama", "--enable-sleep-mode", {}, "with --enable-sleep-mode", marks=slow),
        pytest.param("llama", "--kv-offloading-size 1", {}, "with --kv-offloading-size", marks=slow),
        pytest.param("llama", "", {"bidirectional_kv_xfer": True}, "bidirectional_kv_xfer = True", marks=slow),
        pytest.param("llama", "", {"kv_lease_duration": "long"}, "must be a positive number", marks=slow),
        pytest.param("llama", "", {}, "its own VLLM_NIXL_SIDE_CHANNEL_PORT", marks=slow),
    ],
)
def test_refusals(name, flags, extra, message):
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        with nixl_server(DEVICES[0], f"{EAGER} {flags}", name, port=port, wait=False, **extra) as server:
            assert server.exit_status(200) == 1
            assert message in server.child.log


@slow
def test_the_example_starts_both_and_a_router_and_stops_them(tmp_path):
    folder, judge = tiny("llama")
    client = Client(port := free_port(), judge)
    command = [sys.executable, ROOT / "examples" / "prefill_and_decode.py", folder, f"--port={port}"]
    log = tmp_path / "log"
    with log.open("w") as file:
        flags = [*BASE_FLAGS.split(), "--device=cpu", "--enable-prompt-tokens-details"]
        process = subprocess.Popen([*command, *flags], stdout=file, stderr=file, start_new_session=True)
    try:
        until(lambda: client.healthy() or process.poll() is not None)
        assert client.healthy(), log.read_text()[-4000:]
        client.assert_right([(tokens, 5) for tokens in PROMPTS], streamed=True)
        assert client.post(prompt(9), 10**6).status_code == 400
        until(lambda: "Num successful transfers" in log.read_text(), 30)
        process.terminate()
        until(lambda: not session_members(process.pid), 60)
    finally:
        end(session_members(process.pid))
        process.wait()
