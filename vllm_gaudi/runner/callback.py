"""Stage 4: wait for the copy and trim the padding. It reads only its snapshot, so any thread may run it."""

from collections.abc import Callable

import numpy as np

from vllm_gaudi.sampling.logprobs import read_report
from vllm_gaudi.step.types import Logprobs, Sampled, StepResult


def callback(sampled: Sampled) -> Callable[[], StepResult]:
    """Does now, while the device is busy, all that needs no new token. The returned function waits and finishes."""
    requests, top = sampled.requests, sampled.top
    ids = [request.id for request in requests] + list(sampled.waiting)
    no_tokens: list[list[int]] = [[] for _ in sampled.waiting]
    wanted, own_ids = 0, []
    if top is not None:
        wanted = max(0 if r.options.logprob_token_ids else r.options.logprobs or 0 for r in requests)
        own_ids = [request.options.logprob_token_ids for request in requests]
    prompts = [request for request in requests if request.id in sampled.prompt_reports]

    def finish() -> StepResult:
        if sampled.tokens is None:
            return StepResult(ids, no_tokens)
        arrived = sampled.tokens.wait()[: len(requests)]
        logprobs = None if top is None else read_report(arrived, top, wanted, own_ids)
        tokens = arrived[:, None] if logprobs is None else logprobs.token_ids[:, :1]
        scored = {r.id: _prompt_logprobs(sampled, r.id, r.options.prompt_logprobs or 0) for r in prompts}
        return StepResult(ids, tokens.tolist() + no_tokens, logprobs, scored)

    return finish


def _prompt_logprobs(sampled: Sampled, name: str, wanted: int) -> Logprobs:
    nothing = np.zeros((0, 3 + 2 * sampled.prompt_top), np.float32)  # a prompt of one token has no report
    parts = [download.wait()[:rows] for download, rows in sampled.prompt_reports[name]]
    return read_report(np.concatenate([nothing, *parts]), sampled.prompt_top, wanted)
