"""Counts only the drafts that were verified.

Under async scheduling, vLLM's metrics take every request to have had all its drafts, even where no n-gram matched.
"""

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from vllm_gaudi.plugin.scheduler.rule import Rule


class DraftCounts(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.speculative_config is not None

    @override
    def update_from_output(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        if verified := getattr(output, "verified_drafts", None):
            plan.num_invalid_spec_tokens = {
                request_id: len(drafts) - verified[output.req_id_to_index[request_id]]
                for request_id, drafts in plan.scheduled_spec_decode_tokens.items()
            }
        return super().update_from_output(plan, output)
