"""Lets a request go on whose images touch each other, beside an EAGLE or MTP head.

For such a head, 0.26.0 wants each image a token early and frees it a token late. So two that do not both fit in the
encoder cache wait for each other for ever. Our heads read no image's embeddings.
"""

from typing import Any

from vllm.config import VllmConfig

from vllm_gaudi.plugin.scheduler.rule import Rule


class AdjacentImages(Rule):
    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        return config.speculative_config is not None and config.model_config.is_multimodal_model

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.use_eagle = False  # the cache's manager has been told, and from here on it decides only that
