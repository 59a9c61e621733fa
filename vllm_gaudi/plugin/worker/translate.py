"""vLLM's scheduler output to a StepPlan, and a StepResult to vLLM's runner output."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_gaudi.plugin.compat import installed
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.frontend.request_options import to_options
from vllm_gaudi.plugin.worker.adapters import AdapterLibrary
from vllm_gaudi.plugin.worker.images import axis_shifts, to_images
from vllm_gaudi.plugin.worker.pooling import HostPooler
from vllm_gaudi.step.types import Request, StepPlan, StepResult


class PlanReader:
    def __init__(
        self, vocabulary: int, adapters: AdapterLibrary | None, pooler: HostPooler | None, multi_axis_model: Any
    ) -> None:
        """`multi_axis_model` is the model, if its images have multi-axis positions."""
        self.pooler = pooler
        self.multi_axis_model = multi_axis_model
        self.vocabulary = vocabulary
        self.adapters = adapters
        self.read_arrivals = installed.arrival_reader()

    def __call__(self, output: Any) -> StepPlan:
        if self.adapters:
            self.adapters.let_go(output.finished_req_ids)
        cached = output.scheduled_cached_reqs
        new = output.scheduled_new_reqs
        new_blocks = {
            request_id: groups
            for request_id, groups in zip(cached.req_ids, cached.new_block_ids, strict=True)
            if groups
        }
        new_blocks.update((request.req_id, request.block_ids) for request in new)
        request_ids = cached.req_ids + [request.req_id for request in new]
        return StepPlan(
            released=sorted((*output.finished_req_ids, *(output.preempted_req_ids or ()))),  # alike on every rank
            admitted=list(map(self._to_request, self.read_arrivals(output))),
            new_blocks=new_blocks,
            request_ids=request_ids,
            num_computed_tokens=cached.num_computed_tokens + [request.num_computed_tokens for request in new],
            num_scheduled_tokens=list(map(output.num_scheduled_tokens.__getitem__, request_ids)),
            dropped_images=output.free_encoder_mm_hashes,
        )

    def _to_request(self, arrival: Arrival) -> Request:
        adapter = None
        if self.adapters and arrival.lora_request:
            adapter = self.adapters.hold(arrival.request_id, arrival.lora_request.lora_int_id)
        token_ids = np.array(arrival.token_ids, np.int64)
        if self.pooler:
            head: dict[str, Any] = {"pooling": self.pooler.to_pooling(arrival.params)}
        else:
            head = {"options": to_options(arrival.params, self.vocabulary)}
        request = Request(arrival.request_id, token_ids, arrival.prompt_length, adapter=adapter, **head)
        return self._with_images(request, arrival) if arrival.mm_features else request

    def _with_images(self, request: Request, arrival: Arrival) -> Request:
        shifts = None
        if self.multi_axis_model:
            prompt = request.token_ids[: request.prompt_length].tolist()
            shifts = axis_shifts(self.multi_axis_model, prompt, arrival.mm_features)
        token_ids = np.where(request.token_ids < self.vocabulary, request.token_ids, 0)  # a placeholder may have no row
        return replace(request, token_ids=token_ids, images=to_images(arrival.mm_features), axis_shifts=shifts)


def to_output(result: StepResult, stats: Any = None) -> ModelRunnerOutput:
    output = ModelRunnerOutput(
        req_ids=result.request_ids,
        sampled_token_ids=result.token_ids,
        logprobs=result.logprobs and LogprobsLists(*result.logprobs, _first_logprob_rows(result)),
        prompt_logprobs_dict={
            request_id: LogprobsTensors(*map(_tensor, logprobs))
            for request_id, logprobs in result.prompt_logprobs.items()
        },
        pooler_output=result.pooled,
        cudagraph_stats=stats,
        **installed.output_fields(result.request_ids),
    )
    if result.missing_drafts:
        output.missing_drafts = result.missing_drafts  # for the scheduler's rule `Drafts`
    return output


def _first_logprob_rows(result: StepResult) -> list[int] | None:
    return None if result.width == 1 else list(range(0, len(result.request_ids) * result.width, result.width))


def _tensor(array: np.ndarray) -> torch.Tensor:
    """An empty array has strides of 0, which kill the thread that serializes vLLM's outputs."""
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


class DelayedOutput(installed.output_methods, AsyncModelRunnerOutput):  # type: ignore[name-defined]
    """vLLM asks for the output once the next step is launched, or at once if sampling is not delayed."""

    def __init__(self, finish: Callable[[], StepResult], stats: Any) -> None:
        self.finish = finish
        self.stats = stats

    def get_output(self) -> ModelRunnerOutput:
        return to_output(self.finish(), self.stats)
