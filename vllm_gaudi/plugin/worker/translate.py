"""Turns vLLM's scheduler output into a StepPlan, and a StepResult into vLLM's runner output."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, KVConnectorOutput, LogprobsLists, LogprobsTensors, ModelRunnerOutput

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Feature
from vllm_gaudi.step.types import Request, StepPlan, StepResult


class PlanReader:
    def __init__(self, features: Sequence[Feature]) -> None:
        self._features = features
        self._read_arrivals = vllm_version.arrival_reader()

    def __call__(self, output: SchedulerOutput) -> StepPlan:
        for feature in self._features:
            feature.before_step(output)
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
            admitted=list(map(self._to_request, self._read_arrivals(output))),
            new_blocks=new_blocks,
            request_ids=request_ids,
            num_computed_tokens=cached.num_computed_tokens + [request.num_computed_tokens for request in new],
            num_scheduled_tokens=list(map(output.num_scheduled_tokens.__getitem__, request_ids)),
            snapshots=getattr(output, "snapshots", {}),  # see the scheduler's rule `Snapshots`
        )

    def _to_request(self, arrival: Arrival) -> Request:
        request = Request(arrival.request_id, np.array(arrival.token_ids, np.int64), arrival.prompt_length)
        for feature in self._features:
            request = feature.attach(request, arrival)
        return request


def to_output(
    result: StepResult, stats: CUDAGraphStat | None, transfers: KVConnectorOutput | None
) -> ModelRunnerOutput:
    output = vllm_version.new_output(result.request_ids, result.verified_drafts)
    output.sampled_token_ids = result.token_ids
    output.pooler_output = result.pooled
    output.cudagraph_stats = stats
    output.kv_connector_output = transfers
    if result.logprobs is not None:
        output.logprobs = LogprobsLists(*result.logprobs, _first_logprob_rows(result))
    for request_id, (token_ids, values, ranks) in result.prompt_logprobs.items():
        output.prompt_logprobs_dict[request_id] = LogprobsTensors(_tensor(token_ids), _tensor(values), _tensor(ranks))
    return output


def _first_logprob_rows(result: StepResult) -> list[int] | None:
    rows_per_request = result.decode_query_len
    if rows_per_request == 1:
        return None
    return list(range(0, len(result.request_ids) * rows_per_request, rows_per_request))


def _tensor(array: np.ndarray) -> torch.Tensor:
    """An empty array has strides of 0, which kill the thread that serializes vLLM's outputs."""
    return torch.from_numpy(array).clone(memory_format=torch.contiguous_format)


class DelayedOutput(AsyncModelRunnerOutput):
    """vLLM asks for the output once the next step is launched, or at once if sampling is not delayed."""

    def __init__(
        self, finish: Callable[[], StepResult], stats: CUDAGraphStat | None, transfers: KVConnectorOutput | None
    ) -> None:
        self.finish = finish
        self.stats = stats
        self.transfers = transfers

    def get_output(self) -> ModelRunnerOutput:
        return to_output(self.finish(), self.stats, self.transfers)

    def get_kv_connector_output(self) -> KVConnectorOutput | None:
        return self.transfers
