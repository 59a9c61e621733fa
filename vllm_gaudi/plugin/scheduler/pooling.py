"""Lets a pooling model's steps overlap when texts are short, and finish a text of exactly --max-model-len tokens.

In both versions a text holds one of --max-num-seqs until its result is read, so a step that took them all would leave
the next one empty. 0.26.0 also keeps the last position free for a sampled token, so a chunked text would wait for ever.
"""

from typing import Any

from vllm.config import VllmConfig

from vllm_gaudi.plugin.scheduler.rule import AdmissionRule


class Pooling(AdmissionRule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.model_config.runner_type == "pooling"

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.num_sampled_tokens_per_step = 0

    def most_running(self) -> int:
        most = super().most_running()
        if not self.scheduler_config.async_scheduling:
            return most
        half = (self.scheduler_config.max_num_seqs + 1) // 2
        return min(most, len(self.running) + half)
