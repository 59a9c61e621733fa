"""Lets a request with a step in flight survive a reset of the prefix cache.

In 0.26.0 a reset of running requests drops the token of a step in flight but not its prompt logprobs, and an assertion
then kills the engine. A second reset forgets the tokens that the first still had to drop. With drafts in flight it
counts tokens where it will drop steps, and so drops later steps too.
"""

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from vllm_gaudi.plugin.scheduler.rule import Rule


class CacheReset(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return True

    @override
    def reset_prefix_cache(self, reset_running_requests: bool = False, reset_connector: bool = False) -> bool:
        preempted = self.running if reset_running_requests else []
        owed = [(request, request.async_tokens_to_discard) for request in preempted]
        try:
            return super().reset_prefix_cache(reset_running_requests, reset_connector)
        finally:
            for request, count in owed:
                request.async_tokens_to_discard = min(request.async_tokens_to_discard, 1) + count

    @override
    def update_from_output(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        reports = output.prompt_logprobs_dict
        for request_id in list(reports):
            # The request resumes without an output token, so the runner scores its prompt again.
            if request_id in self.requests and self.requests[request_id].async_tokens_to_discard:
                del reports[request_id]
        return super().update_from_output(plan, output)
