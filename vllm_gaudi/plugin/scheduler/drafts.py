"""Schedules only drafts that exist, and counts no step that had none.

Both versions pad a new request that has one token left with drafts that nobody made. Under
--long-prefill-token-threshold, its counts then go negative.
"""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.spec_decode.metrics import SpecDecodingStats

from vllm_gaudi.plugin.scheduler.rule import Rule


class Drafts(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.speculative_config is not None

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        # vLLM pads nothing if it has a number of drafts for each batch size.
        self.dynamic_sd_lookup = [self.num_spec_tokens] * (1 + self.max_num_running_reqs)

    @override
    def make_spec_decoding_stats(  # type: ignore[override]
        self, stats: SpecDecodingStats | None, *args: Any, **kwargs: Any
    ) -> SpecDecodingStats | None:
        drafts_before = stats.num_draft_tokens if stats else 0
        stats = super().make_spec_decoding_stats(stats, *args, **kwargs)
        if stats and stats.num_draft_tokens == drafts_before:
            stats.num_drafts -= 1
        return stats if stats and stats.num_drafts else None
