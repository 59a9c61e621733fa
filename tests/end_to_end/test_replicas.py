"""Replicas that share their experts must say what one server says, however unevenly they are loaded."""

import pytest

from tests.support.devices import DEVICES
from tests.support.families import flags_of
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.offline import EAGER
from tests.support.quantized import quantized
from tests.support.server import Server, prompt, together, until
from tests.support.speculation import NGRAMS, as_flag

slow = pytest.mark.slow
TWO = "--data-parallel-size 2 --api-server-count 1"
UNCOMPILED = f"{TWO} --enforce-eager"


def assert_right_on(server, replica, jobs):
    def ask(job):
        body = server._body(*job, {"logprobs": 0})
        body["headers"]["X-data-parallel-rank"] = str(replica)
        (choice,) = server.http.post("/v1/completions", **body).raise_for_status().json()["choices"]
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    for (tokens, count), (output, logprobs) in zip(jobs, together(ask, jobs), strict=True):
        server.judge.assert_greedy(tokens, output, count)
        assert logprobs == pytest.approx(server.judge.logprobs(tokens, output)[len(tokens) - 1 :], abs=1e-3)


def assert_right_under_any_load(server):
    assert_right_on(server, 0, [(prompt(70), 6)])
    assert server.metric("vllm_gaudi:real_tokens_total", engine="1") == 0
    assert_right_on(server, 1, [(prompt(3), 6)])
    long_prompts = [(prompt(length), 3) for length in (300, 200, 129)]
    decodes = [(prompt(length), 30) for length in range(1, 8)]
    together(lambda load: assert_right_on(server, *load), [(0, long_prompts), (1, decodes)])


def test_compiled_replicas_and_the_death_of_one():
    with Server(DEVICES[-1], f"{TWO} --enable-expert-parallel", "qwen3_moe") as server:
        assert_right_under_any_load(server)
        server.assert_nothing_compiled()
        assert server.metric("vllm_gaudi:compiles_after_warmup_total") == 0
        server.process_named("EngineCore_DP1").kill()
        assert server.exit_status(120) == 1


@slow
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("deepseek_v2", ""),
        ("deepseek_v2", "--tensor-parallel-size 2 --enable-expert-parallel"),
        ("mixtral", "--tensor-parallel-size 2"),
        ("gpt_oss", ""),
        ("llama4", "--enable-expert-parallel"),
        ("nemotron_3_latent", "--enable-expert-parallel"),
        ("qwen3_5_moe", as_flag(NGRAMS)),
        ("glm5", "--enable-expert-parallel --no-async-scheduling"),
    ],
)
def test_other_models_and_layouts(name, flags):
    flags += " --language-model-only" * bool(flags_of(name))
    with Server(DEVICES[-1], f"{UNCOMPILED} {flags}", name, env=EAGER["env"]) as server:
        assert_right_under_any_load(server)


@slow
def test_other_weights_are_taken_by_all_replicas_while_they_sleep_and_offload():
    other, judge = tiny("mixtral", initializer_range=0.07)
    reload = {"method": "reload_weights", "kwargs": {"weights_path": other}}
    flags = f"{UNCOMPILED} --enable-sleep-mode --kv-offloading-size 0.01"
    with Server(DEVICES[-1], flags, "mixtral", env=EAGER["env"]) as server:
        assert server.http.post("/collective_rpc", json=reload).status_code >= 400
        assert_right_under_any_load(server)
        server.http.post("/sleep?level=2").raise_for_status()
        server.http.post("/collective_rpc", json=reload).raise_for_status()
        server.http.post("/wake_up").raise_for_status()
        server.judge = judge
        for replica in (0, 1):
            assert_right_on(server, replica, [(prompt(70), 6), (prompt(300), 3)])


@slow
def test_compiled_on_the_cpu():
    with Server(DEVICES[0], TWO, "mixtral") as server:
        assert_right_under_any_load(server)
        server.assert_nothing_compiled()


@slow
def test_during_and_after_a_quick_warm_up():
    with Server(DEVICES[-1], TWO, "mixtral", env={"VLLM_GAUDI_QUICK_WARMUP": "1", "VLLM_FULL_WARMUP": "1"}) as server:
        assert_right_under_any_load(server)
        until(lambda: server.metric("vllm_gaudi:warmup_progress") == 2)
        server.assert_right([(prompt(9 * number + 1, "later"), 5) for number in range(12)])


@slow
def test_quantized_experts():
    model = quantized("deepseek_v3", "w8a16")
    with Server(DEVICES[-1], f"{UNCOMPILED} --enable-expert-parallel", model, env=EAGER["env"]) as server:
        assert_right_under_any_load(server)


@slow
@pytest.mark.parametrize(
    ("model", "flags", "env", "named"),
    [
        (lambda: tiny("mixtral"), "--all2all-backend deepep_low_latency", {}, "--all2all-backend"),
        (lambda: tiny("mixtral"), "--enable-lora", {"VLLM_GAUDI_EXPERT_ADAPTERS": "1"}, "with VLLM_GAUDI_EXPERT"),
        (
            lambda: (head("mtp").folder, None),
            as_flag({"method": "mtp", "num_speculative_tokens": 1}),
            {},
            "has experts",
        ),
    ],
)
def test_what_is_not_served_is_refused(model, flags, env, named):
    with Server(DEVICES[0], f"{UNCOMPILED} {flags}", model(), env=env, wait=False) as server:
        assert server.exit_status(200) == 1
        assert named in server.child.log
