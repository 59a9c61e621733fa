"""Stage 4: wait for the copy and trim the padding. It reads only its snapshot, so any thread may run it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from vllm_gaudi.device.base import Download
from vllm_gaudi.sampling.logprobs import read_prompt_reports, read_report
from vllm_gaudi.speculation.verdicts import read_verdicts
from vllm_gaudi.step.types import Logprobs, Pooled, Report, Request, Sampled, StepResult, Verdicts


def callback(sampled: Sampled | Pooled, ended: Callable[[], None] | None = None) -> Callable[[], StepResult]:
    """Does now, while the device is busy, all that needs no new token. The returned function waits and finishes.

    A step that copies nothing back is waited for by `ended`. Otherwise the host would launch all chunks of a long
    prompt at once, and the bridge would hold memory for each launch.
    """
    request_ids = [request.id for request in sampled.requests]
    request_ids += sampled.prefilling
    no_tokens: list[list[int]] = [[] for _ in sampled.prefilling]
    if isinstance(sampled, Pooled):
        return partial(_finish_pooling, sampled, request_ids, ended)

    def finish() -> StepResult:
        if ended:
            ended()
        tokens = sampled.tokens
        prompt_logprobs = _wait_for_prompt_logprobs(sampled)
        if not isinstance(tokens, Verdicts):
            token_ids, logprobs = _wait_for_tokens(tokens, sampled.requests)
            return StepResult(request_ids, token_ids + no_tokens, logprobs, prompt_logprobs)
        token_ids, missing_drafts, width = read_verdicts(tokens, sampled.requests)
        logprobs = _wait_for_logprobs(tokens.report, sampled.requests, width) if tokens.report else None
        return StepResult(request_ids, token_ids + no_tokens, logprobs, prompt_logprobs, width, missing_drafts)

    return finish


def _finish_pooling(pooled: Pooled, request_ids: list[str], ended: Callable[[], None] | None) -> StepResult:
    if ended:
        ended()
    states = [
        torch.cat([download.wait_for_tensor()[rows] for download, rows in stretches]) for stretches in pooled.states
    ]
    results = pooled.head(pooled.requests, states) if states else []
    return StepResult(request_ids, [], pooled=[*results, *[None] * len(pooled.prefilling)])


def _wait_for_tokens(
    tokens: Download | Report | None, requests: Sequence[Request]
) -> tuple[list[list[int]], Logprobs | None]:
    if tokens is None:
        return [], None
    if not isinstance(tokens, Report):
        return tokens.wait()[: len(requests), None].tolist(), None
    logprobs = _wait_for_logprobs(tokens, requests, 1)
    return logprobs.token_ids[:, :1].tolist(), logprobs


def _wait_for_logprobs(report: Report, requests: Sequence[Request], width: int) -> Logprobs:
    wanted = max(request.options.best_logprobs for request in requests)
    own_ids = [request.options.logprob_token_ids for request in requests for _ in range(width)]
    return read_report(report, wanted, own_ids)


def _wait_for_prompt_logprobs(sampled: Sampled) -> dict[str, Logprobs]:
    if not sampled.prompt_reports:
        return {}
    return {
        request.id: read_prompt_reports(sampled.prompt_reports[request.id], request.options.prompt_logprobs or 0)
        for request in sampled.requests
        if request.id in sampled.prompt_reports
    }
