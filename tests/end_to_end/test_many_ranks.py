"""Two ranks must say what one says, which is what transformers says."""

import re
import tempfile
from unittest import mock

import pytest

from tests.support.devices import DEVICES, needs_standin
from tests.support.models import tiny
from tests.support.offline import PROMPTS, assert_answers, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import Server, prompt, together, until


def greedy_and_unseeded(folder, **options):
    llm = open_llm(folder, tensor_parallel_size=2, **options)
    before = llm.collective_rpc("compiled")
    greedy = [answer for size in (1, 3, 8) for answer in generate(llm, PROMPTS[-size:], logprobs=1)]
    drawn = generate(llm, temperature=1, logprobs=1)
    after = llm.collective_rpc("compiled")
    llm.llm_engine.engine_core.shutdown()
    return greedy, drawn, before, after


def on_ray(folder, **options):
    import ray

    # Even with the dashboard off, Ray starts its process, which asks cloud metadata servers where it is running.
    with tempfile.TemporaryDirectory() as scratch, mock.patch("ray._private.node.Node.start_api_server"):
        resources = {"num_cpus": 0, "resources": {"HPU": 2}, "object_store_memory": 100 << 20}
        ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", _temp_dir=scratch, **resources)
        try:
            return greedy_and_unseeded(folder, distributed_executor_backend="ray", **options)
        finally:
            ray.shutdown()


def check(device_type, run, name, compiled=False, **options):
    folder, judge = tiny(name)
    env = {"VLLM_SKIP_WARMUP": str(not compiled)}
    greedy, drawn, before, after = isolated(device_type, run, folder, enforce_eager=not compiled, env=env, **options)
    assert_answers(judge, greedy)
    assert_answers(judge, drawn, greedy=False)  # right logprobs show that both ranks fed the same tokens
    assert len(before) == 2
    if compiled:
        assert after == before


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])  # without and with a shared expert
@pytest.mark.cpu_too("mixtral-True")
def test_moe_on_two_processes(device_type, name, expert_parallel):
    check(device_type, greedy_and_unseeded, name, enable_expert_parallel=expert_parallel)


@pytest.mark.parametrize("expert_parallel", [pytest.param(False, marks=pytest.mark.slow), True])
def test_moe_on_ray(expert_parallel):
    check(DEVICES[-1 if expert_parallel else 0], on_ray, "mixtral", enable_expert_parallel=expert_parallel)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expert_parallel"), [("llama", False), ("mixtral", True), ("deepseek_v3", False)])
def test_two_ranks_compiled(device_type, name, expert_parallel):
    check(device_type, greedy_and_unseeded, name, compiled=True, enable_expert_parallel=expert_parallel)


@needs_standin
def test_two_compiled_ranks_serve_during_a_quick_warm_up_and_finish_it_in_step():
    env = {"VLLM_GAUDI_QUICK_WARMUP": "1", "VLLM_FULL_WARMUP": "1"}
    with Server("hpu", "--tensor-parallel-size 2 --max-num-seqs 16 --enable-prompt-tokens-details", env=env) as server:
        server.assert_right([(prompt(7 * number + 1), 5) for number in range(12)])
        until(lambda: server.metric("vllm_gaudi:warmup_progress") == 1)
        assert server.ask_workers("recipes_not_warmed") == [[], []]
        assert re.search(r"Quick warm-up: (\d+) of \1 finer shapes are compiled", server.child.log)

        server.compiled_at_ready = server.ask_workers("compiled")
        answer = server.post(prompt(78), 5).json()  # from blocks that were written before the warm-up ended
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 64
        server.judge.assert_greedy(prompt(78), answer["choices"][0]["token_ids"], 5)
        server.assert_right([(prompt(9 * number + 1, "later"), 5) for number in range(12)])
        server.assert_nothing_compiled()
        for rank in server.ask_workers("regions"):
            assert rank["wrapped"] == rank["in_vllms_code"]
            assert min(rank["replayed"]) > 0


def test_a_rank_that_dies_ends_the_server():
    with Server(DEVICES[0], "--tensor-parallel-size 2 --enforce-eager") as server:
        server.assert_well()
        server.process_named("Worker_TP1").kill()
        assert server.exit_status(120) == 1
        assert "died unexpectedly" in server.child.log


def test_dense_data_parallel():
    with Server(
        DEVICES[-1], "--data-parallel-size 2 --api-server-count 1 --enforce-eager", env={"VLLM_SKIP_WARMUP": "1"}
    ) as server:
        server.assert_right([(prompt(5 + number), 20) for number in range(16)])
        assert all(server.metric("vllm_gaudi:real_tokens_total", engine=engine) > 0 for engine in "01")
        drawn = together(lambda _: tuple(server.tokens(prompt(5), 10, temperature=1)), range(16))
        assert len(set(drawn)) == 16
        assert set(server.ask_workers("local_workers")) == {"2"}  # which share the host's memory and cores
