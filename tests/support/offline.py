"""The offline LLM class. These functions run in a child process."""

import os

from tests.support.probe import PROBE
from tests.support.server import prompt

SMALL = {"dtype": "float32", "block_size": 16, "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 48}
PROMPTS = [prompt(length) for length in (1, 5, 16, 17, 33, 70, 100, 3)]
COUNT = 12


def open_llm(folder, **options):
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return LLM(folder, **{**SMALL, "worker_extension_cls": PROBE, **options})


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def generate(llm, prompts=PROMPTS, **options):
    """(prompt, tokens, their logprobs or None) for each prompt."""
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": COUNT, "ignore_eos": True, **options})
    answers = []
    for result in llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False):
        tokens, reports = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        values = reports and [report[token].logprob for token, report in zip(tokens, reports, strict=True)]
        answers.append((result.prompt_token_ids, tokens, values))
    return answers


def answer_in_batches(folder, **options):
    """Greedy answers in batches of 1, 3 and 8, and what was compiled before and after them."""
    llm = open_llm(folder, **options)
    before = llm.collective_rpc("compiled")
    answers = [answer for size in (1, 3, 8) for answer in generate(llm, PROMPTS[-size:], logprobs=0)]
    after = llm.collective_rpc("compiled")
    llm.llm_engine.engine_core.shutdown()
    return answers, before, after


def assert_answers(judge, answers, greedy=True):
    import pytest

    for tokens, output, logprobs in answers:
        if greedy:
            judge.assert_greedy(tokens, output, COUNT)
        assert logprobs == pytest.approx(judge.logprobs(tokens, output)[len(tokens) - 1 :], abs=1e-3)
