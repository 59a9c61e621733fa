"""Gives each request of a LongRoPE model the rotary table that transformers would."""

import torch
from vllm.config import VllmConfig

from vllm_gaudi.errors import StartupError
from vllm_gaudi.features.long_rope.tables import TableChoice
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup


def short_table_length(config: VllmConfig) -> int:
    """Gives the length past which a request needs the long table, or 0 if no request can."""
    model = config.model_config
    parameters = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return 0
    length = parameters["original_max_position_embeddings"]
    return length if length < model.max_model_len else 0


class LongRope(Feature):
    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return short_table_length(config) > 0

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._short_length = short_table_length(setup.config)
        rotaries = [layer for layer in setup.model.modules() if hasattr(layer, "short_cos_sin_cache")]
        if not rotaries:
            raise StartupError(
                "vllm_gaudi cannot choose between the two rotary tables of this model for each request. "
                f"Lower --max-model-len to {self._short_length}."
            )
        for layer in rotaries:
            tables = [getattr(layer, name) for name in ("short_cos_sin_cache", "cos_sin_cache")]
            assert len(tables[0]) == self._short_length, "the layer switches at another length than its config says"
            layer.cos_sin_cache = torch.cat(tables)
            vars(layer)["has_both_tables"] = True

    def build(self, assembly: Assembly) -> None:
        assembly.parts.append(TableChoice(self._short_length, self.setup.config.scheduler_config.max_num_seqs))
