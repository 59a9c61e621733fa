import re
from types import SimpleNamespace

import pytest
import torch

from tests.support.devices import DEVICES, load_bridge, needs_standin
from tests.support.models import tiny
from tests.support.offline import generate, open_llm, worker_of
from tests.support.processes import Child, isolated
from tests.support.server import prompt
from vllm_gaudi.errors import StartupError


def worst_case_memory(folder):
    """256 sequences that use every option, after a prompt of full length with prompt_logprobs."""
    limits = {"max_num_seqs": 256, "max_num_batched_tokens": 256, "max_model_len": 512, "block_size": 128}
    llm = open_llm(folder, enforce_eager=True, gpu_memory_utilization=0.9, **limits)
    hpu = load_bridge().hpu
    hpu.reset_peak_memory_stats()
    options = {"temperature": 1, "top_p": 0.9, "frequency_penalty": 1, "logprobs": 20, "max_tokens": 1}
    generate(llm, [prompt(511)], prompt_logprobs=20, **options)
    generate(llm, [[number] for number in range(256)], **options)
    return hpu.max_memory_allocated() / hpu.mem_get_info()[1], worker_of(llm).cache_config.num_gpu_blocks


@needs_standin
def test_the_cache_leaves_room_for_the_largest_step():
    folder = tiny("llama", vocab_size=150_000, hidden_size=32)[0]
    used, blocks = isolated("hpu", worst_case_memory, folder, env={"STANDIN_MEMORY_GIB": "3", "VLLM_SKIP_WARMUP": "1"})
    assert 0.85 < used <= 0.9
    assert blocks > 1000


@needs_standin
@pytest.mark.parametrize(
    ("gib", "text", "options", "flag"),
    [
        ("0.0001", "workspace", {}, "--tensor-parallel-size"),
        ("1", "", {"gpu_memory_utilization": 0.001}, "--max-num-batched-tokens"),
        ("0.05", "", {"kv_cache_memory_bytes": 2**28}, "--kv-cache-memory-bytes"),
        ("0.05", "allocator", {"kv_cache_memory_bytes": 2**28}, "--kv-cache-memory-bytes"),
    ],
)
def test_running_out_of_memory_names_a_flag(gib, text, options, flag):
    env = {"STANDIN_MEMORY_GIB": gib, **({"STANDIN_OUT_OF_MEMORY": text} if text else {})}
    with Child("hpu", open_llm, tiny("llama")[0], enforce_eager=True, env=env, **options) as child:
        child.process.join(200)
        assert re.search(f"NoRoomError: .*memory.*{flag}", child.log), child.failure


def longest_answer(folder):
    from vllm_gaudi.plugin.worker import memory

    memory.CPU_CACHE_BYTES = 0  # as for a model of which one request needs more
    llm = open_llm(folder, enforce_eager=True, max_num_seqs=1, max_num_batched_tokens=128)
    return generate(llm, [prompt(116)])[0][1]


@pytest.mark.skipif("cpu" not in DEVICES, reason="a card's cache takes all its memory")
def test_the_cpus_cache_holds_one_request_of_unequal_cache_groups():
    kinds = ("sliding_attention",) * 3 + ("full_attention",) * 2
    folder, judge = tiny("gemma3", num_hidden_layers=5, layer_types=kinds, sliding_window=120)
    judge.assert_greedy(prompt(116), isolated("cpu", longest_answer, folder), 12)


def error_of_queued_work():
    from vllm_gaudi.plugin.worker.memory import out_of_memory

    def synchronize():
        raise RuntimeError("Failed to allocate 9 bytes")

    with (
        pytest.raises(StartupError) as error,
        out_of_memory(SimpleNamespace(synchronize=synchronize), "testing", "Wait"),
    ):
        pass
    return str(error.value)


def test_memory_that_runs_out_in_queued_work_gets_the_advice_too():
    assert isolated(DEVICES[0], error_of_queued_work) == "Out of device memory while testing. Wait."


QUEUED_BYTES = 200_000


def events_of_loading(folder, cgroup):
    from vllm_gaudi.device import host
    from vllm_gaudi.plugin.worker import assemble, weights

    host._CGROUP = cgroup
    weights.QUEUED_BYTES = QUEUED_BYTES
    torch.set_num_threads(2)
    seen = []

    def load_weights(*arguments):
        with load_bridge()._compile.recording() as record:
            model = weights.load_weights(*arguments)
        seen.extend((record.events, torch.get_num_threads()))
        return model

    assemble.load_weights = load_weights
    open_llm(folder, enforce_eager=True, kv_cache_memory_bytes=2**20)
    return seen


@needs_standin
def test_loading_waits_by_bytes_and_keeps_to_the_quota_of_processors(tmp_path):
    folder, judge = tiny("llama")
    (tmp_path / "cpu.max").write_text("100000 100000")
    env = {"VLLM_SKIP_WARMUP": "1", "OMP_NUM_THREADS": ""}
    events, threads = isolated("hpu", events_of_loading, folder, tmp_path, env=env)
    most = sum(tensor.nbytes for tensor in judge.model.state_dict().values()) // QUEUED_BYTES
    assert 0 < most // 2 <= events.count("S") <= most
    assert threads == 1
