"""vLLM's scheduler output to a StepPlan, and a StepResult to vLLM's runner output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_gaudi.plugin import compat
from vllm_gaudi.plugin.frontend.request_options import to_options
from vllm_gaudi.step.types import Request, StepPlan, StepResult


class PlanReader:
    """Remembers each request until it finishes, because one that resumes may come without its options."""

    def __init__(self, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.requests: dict[str, Request] = {}

    def __call__(self, output: Any) -> StepPlan:
        for name in output.finished_req_ids:
            self.requests.pop(name, None)
        cached, new = output.scheduled_cached_reqs, output.scheduled_new_reqs
        blocks = {name: ids[0] for name, ids in zip(cached.req_ids, cached.new_block_ids, strict=True) if ids}
        blocks.update((request.req_id, request.block_ids[0]) for request in new)
        ids = cached.req_ids + [request.req_id for request in new]
        return StepPlan(
            released=[*output.finished_req_ids, *(output.preempted_req_ids or ())],
            admitted=[self._admit(arrival) for arrival in compat.arrivals(output)],
            new_blocks=blocks,
            ids=ids,
            starts=cached.num_computed_tokens + [request.num_computed_tokens for request in new],
            counts=list(map(output.num_scheduled_tokens.__getitem__, ids)),
        )

    def _admit(self, arrival: compat.Arrival) -> Request:
        tokens = np.array(arrival.tokens, np.int64)
        if arrival.prompt_length is None:
            return replace(self.requests[arrival.id], tokens=tokens)
        request = Request(arrival.id, tokens, arrival.prompt_length, to_options(arrival.params, self.vocabulary))
        self.requests[arrival.id] = request
        return request


def to_output(result: StepResult, stats: Any = None) -> ModelRunnerOutput:
    return ModelRunnerOutput(
        req_ids=result.ids,
        sampled_token_ids=result.tokens,
        logprobs=result.logprobs and LogprobsLists(*result.logprobs),
        prompt_logprobs_dict={
            name: LogprobsTensors(*map(_tensor, logprobs)) for name, logprobs in result.prompt_logprobs.items()
        },
        cudagraph_stats=stats,
        **compat.output_index(result.ids),
    )


def _tensor(array: np.ndarray) -> torch.Tensor:
    """An empty array has strides of 0, which kill the thread that serializes vLLM's outputs."""
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


class DelayedOutput(compat.VersionedOutput, AsyncModelRunnerOutput):
    """vLLM asks for the output once the next step is launched, or at once if sampling is not delayed."""

    def __init__(self, finish: Callable[[], StepResult], stats: Any) -> None:
        self.finish, self.stats = finish, stats

    def get_output(self) -> ModelRunnerOutput:
        return to_output(self.finish(), self.stats)
