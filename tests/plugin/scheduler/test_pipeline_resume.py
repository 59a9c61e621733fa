"""Three stages and a cache so small that requests are preempted, and find room again, all the time."""

import random

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt

_generator = random.Random(0)
JOBS = [(prompt(_generator.randint(8, 16), seed), _generator.randint(2, 14)) for seed in range(120)]


def answer(folder, **options):
    from vllm import SamplingParams

    limits = {"max_model_len": 32, "num_gpu_blocks_override": 5, "max_num_batched_tokens": 20, "max_num_seqs": 4}
    llm = open_llm(folder, pipeline_parallel_size=3, disable_log_stats=False, **limits, **options)
    params = [SamplingParams(temperature=0, max_tokens=count, ignore_eos=True) for _, count in JOBS]
    results = llm.generate([{"prompt_token_ids": tokens} for tokens, _ in JOBS], params, use_tqdm=False)
    preemptions = sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")
    llm.llm_engine.engine_core.shutdown()
    return [list(result.outputs[0].token_ids) for result in results], preemptions


def test_no_token_comes_twice():
    folder, judge = tiny("llama", num_hidden_layers=3)
    outputs, preemptions = isolated(DEVICES[0], answer, folder, **EAGER)
    assert preemptions > 10
    for (tokens, count), output in zip(JOBS, outputs, strict=True):
        judge.assert_greedy(tokens, output, count)
