"""A prefix that has left the device must come back from the host, and give what transformers gives."""

import contextlib
import itertools
from unittest import mock

import msgspec
import pytest
import zmq

from tests.plugin.adopt.test_long_rope import phi4_mini
from tests.support.adapters import mixed_adapters
from tests.support.devices import DEVICES
from tests.support.families import flags_of
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.offline import EAGER, assert_answers, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import Server, free_port, prompt, until
from tests.support.soak import Traffic, soak
from tests.support.speculation import NGRAMS, as_flag

slow = pytest.mark.slow
OFFLOAD = "--kv-offloading-size 0.01"
UNCOMPILED = f"{OFFLOAD} --enforce-eager"
SMALL_CACHE = "--max-model-len 500 --max-num-batched-tokens 32 --num-gpu-blocks-override 40"
PROMPTS = [prompt(length) for length in (40, 100, 333)]


def host_hits(server):
    return server.metric("vllm:external_prefix_cache_hits_total")


def ask(server, tokens, **options):
    choice = server.complete(tokens, 6, logprobs=0, **options)
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def push_out(server):
    """Empties the device's prefix cache, and has other requests write to its blocks."""
    server.wait_until_idle()
    server.http.post("/reset_prefix_cache").raise_for_status()
    for seed in range(2):
        server.tokens(prompt(400, f"other {seed}"), 1, cache_salt=str(host_hits(server)))


def assert_comes_back(server, judge=None, **options):
    first = [ask(server, tokens, **options) for tokens in PROMPTS]
    push_out(server)
    before = host_hits(server)
    for tokens, (output, logprobs) in zip(PROMPTS, first, strict=True):
        again = ask(server, tokens, **options)
        assert again == (output, pytest.approx(logprobs, abs=1e-3))
        if judge:
            assert logprobs == pytest.approx(judge.logprobs(tokens, output)[len(tokens) - 1 :], abs=1e-3)
    until(lambda: host_hits(server) - before >= sum(len(tokens) - 32 for tokens in PROMPTS), 20)


def test_a_compiled_server_with_a_small_cache():
    with Server(DEVICES[-1], f"{OFFLOAD} {SMALL_CACHE}") as server:
        assert_comes_back(server, server.judge)
        output, scores = server.echoed(PROMPTS[1], 2, logprobs=0)  # which must not start from a hit
        assert scores == pytest.approx(server.judge.logprobs(PROMPTS[1], output), abs=1e-3)

        loaded = server.metric("vllm:kv_offload_load_bytes_total")
        server.assert_right([(prompt(150, number), 200) for number in range(4)])
        assert server.metric("vllm:num_preemptions_total") > 0
        assert server.metric("vllm:kv_offload_load_bytes_total") > loaded
        soak(server, 60, 0, Traffic({None: server.judge}))
        server.assert_nothing_compiled()


def test_on_the_cpu_through_the_transfer_config_with_events():
    from vllm.distributed.kv_events import BlockStored, KVEventBatch

    address = f"tcp://127.0.0.1:{free_port()}"
    flags = (
        "--enforce-eager --kv-transfer-config.kv_connector=OffloadingConnector --kv-transfer-config.kv_role=kv_both "
        "--kv-transfer-config.kv_connector_extra_config.cpu_bytes_to_use=10000000 "
        f"--kv-events-config.enable_kv_cache_events=true --kv-events-config.endpoint={address} "
        "--kv-events-config.publisher=zmq"
    )
    with zmq.Context() as context, context.socket(zmq.SUB) as subscriber:
        subscriber.bind(address)  # vLLM connects to an address without a wildcard
        subscriber.subscribe("")
        with Server(DEVICES[0], flags, env=EAGER["env"]) as server:
            subscriber.poll(500)
            assert_comes_back(server, server.judge)
        events = []
        while subscriber.poll(200):
            events += msgspec.msgpack.decode(subscriber.recv_multipart()[-1], type=KVEventBatch).events
    stored = [event for event in events if isinstance(event, BlockStored)]
    assert {event.medium for event in stored} == {"GPU", "CPU"}
    assert PROMPTS[2][:16] in [event.token_ids[:16] for event in stored]


@slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama", "--tensor-parallel-size 2"),
        ("llama", "--no-async-scheduling --no-enable-prefix-caching"),
        ("llama", as_flag(NGRAMS)),
        ("deepseek_v2", "--tensor-parallel-size 2"),
        ("glm5", ""),
        ("gemma3", "--kv-cache-memory-bytes 2000000"),
        ("gemma4_e4b", "--kv-cache-memory-bytes 2000000"),
    ],
)
def test_other_caches_and_layouts(name, flags):
    flags += " --language-model-only" * bool(flags_of(name))
    with Server(DEVICES[-1], f"{UNCOMPILED} {flags}", name, env=EAGER["env"]) as server:
        assert_comes_back(server, server.judge)


@slow
@pytest.mark.parametrize("flags", ["--kv-cache-dtype fp8", "--dtype bfloat16"])
def test_a_narrow_cache_gives_what_a_hit_on_the_device_gives(device_type, flags):
    with Server(device_type, f"{UNCOMPILED} {flags} --num-gpu-blocks-override 40", env=EAGER["env"]) as server:
        ask(server, PROMPTS[2])
        from_device = ask(server, PROMPTS[2])
        push_out(server)
        assert ask(server, PROMPTS[2]) == from_device
        until(lambda: host_hits(server) == 320, 20)


@slow
def test_with_a_drafter():
    own = head("eagle")
    flags = f"{UNCOMPILED} {as_flag(own.asked)}"
    with Server(DEVICES[-1], flags, (own.folder, own.judge), env=EAGER["env"]) as server:
        assert_comes_back(server, server.judge)


@slow
def test_an_adapter_has_blocks_of_its_own():
    path, adapted = mixed_adapters(tiny("llama")[1])[0]
    with Server(DEVICES[-1], f"{UNCOMPILED} --enable-lora --lora-modules a={path}", env=EAGER["env"]) as server:
        assert_comes_back(server, server.judge)
        assert_comes_back(server, adapted, model="a")


def with_stores_that_lag(folder, **options):
    """The prompts fill the cache several times over, and faster than their blocks can leave."""
    with (
        mock.patch("vllm_gaudi.features.transfer.mover._PIECE_PAGES", (2,)),
        mock.patch("vllm_gaudi.features.transfer.host_tier.STORES_UNDER_WAY", 1),
    ):
        llm = open_llm(folder, kv_offloading_size=0.01, num_gpu_blocks_override=12, **options)
        prompts = [prompt(100, seed) for seed in range(8)]
        generate(llm, prompts, max_tokens=1)
        return generate(llm, prompts, logprobs=0)


def test_blocks_leave_before_they_are_written_again():
    folder, judge = tiny("llama")
    answers = isolated(DEVICES[-1], with_stores_that_lag, folder, max_num_batched_tokens=128, **EAGER)
    assert_answers(judge, answers)


def disturbed_at_every_step(folder, other, **options):
    """Each disturbance meets requests that are queued, loading, loaded, in their prompt and decoding."""
    from vllm import SamplingParams

    llm = open_llm(folder, kv_offloading_size=0.01, enable_sleep_mode=True, **options)
    engine = llm.llm_engine
    prompts = [prompt(length) for length in (100, 70, 90, 64)]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    weights = [folder, other]

    def reload(_):
        weights.reverse()
        for _ in range(2):
            llm.collective_rpc("reload_weights", kwargs={"weights_path": weights[0]})

    def sleep(ids):
        llm.sleep(1, mode="keep")
        engine.abort_request(ids[:1], internal=True)
        llm.wake_up()

    def reset_the_device_alone(_):
        with contextlib.suppress(RuntimeError):  # while a load is under way
            engine.reset_prefix_cache(reset_running_requests=True)

    def abort(ids):
        engine.abort_request(ids, internal=True)

    answers = []
    generate(llm, prompts[:2])
    for disturb, steps in itertools.product((abort, sleep, reset_the_device_alone, reload), (0, 1, 2, 3, 5)):
        assert engine.reset_prefix_cache()
        ids = llm.enqueue([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
        for _ in range(steps):
            engine.step()
        disturb(ids)
        while engine.has_unfinished_requests():
            engine.step()
        answers.append((weights[0], generate(llm, prompts, logprobs=0)))
        assert engine.reset_prefix_cache(reset_connector=True), "a block has leaked"
        generate(llm, prompts[:2], max_tokens=4)
    return answers


def test_aborts_sleep_resets_and_other_weights_at_any_moment():
    judges = dict([tiny("llama"), tiny("llama", initializer_range=0.07)])
    for folder, answers in isolated(DEVICES[-1], disturbed_at_every_step, *judges, **EAGER):
        assert_answers(judges[folder], answers)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("granite4", OFFLOAD, "offloading the KV cache with state layers"),
        ("llama", "--kv-offloading-size 100000", "GiB of the host's memory"),
        pytest.param("LongRoPE", OFFLOAD, "both of LongRoPE's tables", marks=slow),
        pytest.param("llama", "--kv-offloading-size 0.000001", "Not one block fits", marks=slow),
        pytest.param("llama", "--kv-offloading-size 0", "needs a positive size", marks=slow),
        pytest.param("llama", f"{OFFLOAD} --pipeline-parallel-size 2", "with pipeline parallel", marks=slow),
        pytest.param("llama", f"{OFFLOAD} --kv-offloading-backend lmcache", "lmcache", marks=slow),
        pytest.param(
            "llama",
            f"{OFFLOAD} --kv-transfer-config.kv_connector_extra_config.block_size=64",
            "block_size = 64 in kv_connector_extra_config",
            marks=slow,
        ),
    ],
)
def test_refusals(name, flags, message):
    model = phi4_mini() if name == "LongRoPE" else name
    with Server(DEVICES[0], f"--enforce-eager {flags}", model, wait=False) as server:
        assert server.exit_status(200) == 1
        assert message in server.child.log
