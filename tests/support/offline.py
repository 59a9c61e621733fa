"""The offline LLM class. These functions run in a child process."""

import itertools
import os
from typing import NamedTuple

import numpy as np

from tests.support.probe import PROBE
from tests.support.server import prompt

SMALL = {"dtype": "float32", "block_size": 16, "max_model_len": 128, "max_num_seqs": 4, "max_num_batched_tokens": 48}
PROMPTS = [prompt(length) for length in (1, 5, 16, 17, 33, 70, 100, 3)]
COUNT = 12
EAGER = {"enforce_eager": True, "env": {"VLLM_SKIP_WARMUP": "1"}}  # for `isolated`


def open_llm(folder, **options):
    from vllm import LLM

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    return LLM(folder, **{**SMALL, "worker_extension_cls": PROBE, **options})


def only_start(opener, folder, **options):
    """For a refusal's test. An LLM cannot be sent back, so returning one would also end the child with status 1."""
    opener(folder, **options)


def worker_of(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def generate(llm, prompts=PROMPTS, adapters=None, **options):
    """(prompt, tokens, their logprobs or None) for each prompt."""
    from vllm import SamplingParams

    params = SamplingParams(**{"temperature": 0, "max_tokens": COUNT, "ignore_eos": True, **options})
    answers = []
    inputs = [{"prompt_token_ids": each} for each in prompts]
    for result in llm.generate(inputs, params, lora_request=adapters, use_tqdm=False):
        tokens, reports = list(result.outputs[0].token_ids), result.outputs[0].logprobs
        values = reports and [report[token].logprob for token, report in zip(tokens, reports, strict=True)]
        answers.append((result.prompt_token_ids, tokens, values))
    return answers


class Session(NamedTuple):
    answers: list
    compiled_at_ready: list  # these three have an entry for each rank
    compiled_at_end: list
    regions: list

    def assert_served_compiled(self, wrapped=None, replayed=True):
        """Nothing compiled after ready, and every layer's launch was replayed.

        `wrapped` says whether the residual wrapper must be there. Without it, a model may also be one that this vLLM
        runs in transformers' code, which has no residual: so a test of the wrapper itself must give it.
        """
        assert self.compiled_at_ready[0]["graphs"] > 0
        assert self.compiled_at_end == self.compiled_at_ready
        for rank in self.regions:
            assert (min(rank["replayed"]) > 3 * COUNT) == replayed, rank
            assert rank["wrapped"] == (rank["in_vllms_code"] if wrapped is None else wrapped), rank


def answer_in_batches(folder, **options):
    """Greedy answers in batches of 1, 3 and 8."""
    llm = open_llm(folder, **options)
    at_ready = llm.collective_rpc("compiled")
    answers = [answer for size in (1, 3, 8) for answer in generate(llm, PROMPTS[-size:], logprobs=0)]
    session = Session(answers, at_ready, llm.collective_rpc("compiled"), llm.collective_rpc("regions"))
    llm.llm_engine.engine_core.shutdown()
    return session


def answer_under_pressure(folder, **options):
    """Prompts arrive beside decodes and are cut into chunks. Twice, all running requests are preempted."""
    llm = open_llm(folder, **options)
    at_ready = llm.collective_rpc("compiled")
    engine = llm.llm_engine
    step = engine.step
    steps = itertools.count()

    def step_or_preempt():
        if next(steps) in (6, 25):
            assert engine.has_unfinished_requests()
            assert engine.reset_prefix_cache(reset_running_requests=True)
        return step()

    engine.step = step_or_preempt
    answers = generate(llm, logprobs=0) + generate(llm, PROMPTS[-3:], logprobs=0)
    assert next(steps) > 25
    session = Session(answers, at_ready, llm.collective_rpc("compiled"), llm.collective_rpc("regions"))
    engine.engine_core.shutdown()
    return session


def assert_answers(judge, answers, greedy=True):
    import pytest

    for tokens, output, logprobs in answers:
        if greedy:
            judge.assert_greedy(tokens, output, COUNT)
        assert logprobs == pytest.approx(judge.logprobs(tokens, output)[len(tokens) - 1 :], abs=1e-3)


def assert_rounds_like_transformers(judge, dtype, answers):
    """Against float32, our logprobs may be off by twice as much as those of transformers in the same dtype."""
    assert_rounds_like(judge, judge.in_dtype(dtype), answers)


def assert_rounds_like(judge, rounded, answers):
    """Against `judge`, our logprobs may be off by twice as much as those of `rounded`, and our picks twice as often."""
    ours = []
    theirs = []
    our_picks = []
    their_picks = []
    for tokens, output, logprobs in answers:
        first = len(tokens) - 1
        exact = np.array(judge.logprobs(tokens, output)[first:])
        ours += list(abs(logprobs - exact))
        theirs += list(abs(rounded.logprobs(tokens, output)[first:] - exact))
        best, their_best = (
            each.logits([*tokens, *output[:-1]])[first:].argmax(-1).numpy() for each in (judge, rounded)
        )
        our_picks += list(best != output)
        their_picks += list(best != their_best)
    assert np.mean(our_picks) < 2 * np.mean(their_picks) + 0.05, (sum(our_picks), sum(their_picks))
    # Not the very greatest error: rounding can send a token to another expert, in either program.
    for share in (0.5, 0.9):
        assert np.quantile(ours, share) < 2 * np.quantile(theirs, share)
