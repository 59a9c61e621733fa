"""Schedules and counts only drafts that exist.

0.26.0 pads a new request that has one token left with drafts that nobody made. Near the length limit, or under
--long-prefill-token-threshold, its counts then go negative. Under async scheduling its metrics also take every request
to have had all its drafts, even where no n-gram matched.
"""

from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_gaudi.plugin.scheduler.rule import Rule


class Drafts(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.speculative_config is not None

    def __init__(self, **arguments: object) -> None:
        super().__init__(**arguments)
        # vLLM pads nothing if it has a number of drafts for each batch size.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (1 + self.scheduler_config.max_num_seqs)

    def update_from_output(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> object:
        plan.num_invalid_spec_tokens = getattr(output, "missing_drafts", None)
        return super().update_from_output(plan, output)

    def make_spec_decoding_stats(
        self,
        stats: SpecDecodingStats | None,
        num_draft_tokens: int,
        num_accepted_tokens: int,
        num_invalid_spec_tokens: dict[str, int] | None,
        request_id: str,
    ) -> SpecDecodingStats | None:
        if (num_invalid_spec_tokens or {}).get(request_id, 0) == num_draft_tokens:
            return stats
        return super().make_spec_decoding_stats(
            stats, num_draft_tokens, num_accepted_tokens, num_invalid_spec_tokens, request_id
        )
