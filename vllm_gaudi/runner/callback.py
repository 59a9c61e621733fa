"""Stage 4: wait for the copy and trim the padding. It reads only its snapshot, so any thread may run it."""

from collections.abc import Callable

from vllm_gaudi.sampling.logprobs import read_prompt_reports, read_report
from vllm_gaudi.step.types import Logprobs, Report, Sampled, StepResult


def callback(sampled: Sampled) -> Callable[[], StepResult]:
    """Does now, while the device is busy, all that needs no new token. The returned function waits and finishes."""
    request_ids = [request.id for request in sampled.requests]
    request_ids += sampled.prefilling
    no_tokens: list[list[int]] = [[] for _ in sampled.prefilling]

    def finish() -> StepResult:
        token_ids, logprobs = _wait_for_tokens(sampled)
        return StepResult(request_ids, token_ids + no_tokens, logprobs, _wait_for_prompt_logprobs(sampled))

    return finish


def _wait_for_tokens(sampled: Sampled) -> tuple[list[list[int]], Logprobs | None]:
    if sampled.tokens is None:
        return [], None
    if not isinstance(sampled.tokens, Report):
        return sampled.tokens.wait()[: len(sampled.requests), None].tolist(), None
    wanted = max(request.options.best_logprobs for request in sampled.requests)
    own_ids = [request.options.logprob_token_ids for request in sampled.requests]
    logprobs = read_report(sampled.tokens, wanted, own_ids)
    return logprobs.token_ids[:, :1].tolist(), logprobs


def _wait_for_prompt_logprobs(sampled: Sampled) -> dict[str, Logprobs]:
    if not sampled.prompt_reports:
        return {}
    return {
        request.id: read_prompt_reports(sampled.prompt_reports[request.id], request.options.prompt_logprobs or 0)
        for request in sampled.requests
        if request.id in sampled.prompt_reports
    }
