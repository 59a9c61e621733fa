"""Important requests arrive during a long prompt's prefill, in a cache that cannot hold them all.

All claim one time of arrival, as the choices of one request do.
"""

import random

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, assert_answers, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt
from tests.support.stepping import Job, run_jobs

FLAGS = {
    "scheduling_policy": "priority",
    "long_prefill_token_threshold": 64,
    "num_gpu_blocks_override": 34,
    "max_model_len": 512,
    "max_num_batched_tokens": 128,
    "disable_log_stats": False,
}


def jobs_of(seed):
    rng = random.Random(seed)
    long = Job(0, {"prompt_token_ids": prompt(rng.randint(440, 490), seed)}, priority=min(seed % 4, 1))
    short = [Job(rng.randint(1, 6), {"prompt_token_ids": prompt(rng.randint(5, 60), (seed, n))}) for n in range(3)]
    return [long, *short]


def answer(folder, **options):
    llm = open_llm(folder, **FLAGS, **options)
    answers = [each for seed in range(40) for each in run_jobs(llm, jobs_of(seed))]
    return answers, sum(metric.value for metric in llm.get_metrics() if metric.name == "vllm:num_preemptions")


def test_no_request_reads_a_block_that_was_never_written():
    folder, judge = tiny("llama")
    answers, preemptions = isolated(DEVICES[0], answer, folder, **EAGER)
    assert preemptions > 20
    assert_answers(judge, answers)
