"""Takes back what vLLM has set for some kinds of model, with its own runner in mind."""

from typing import TYPE_CHECKING

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.platform.images import turn_off_other_media

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def undo_defaults_for_gpus(config: "VllmConfig") -> None:
    model = config.model_config
    attention = config.attention_config

    if attention.backend and attention.backend.name == "TRITON_ATTN" and len(vllm_version.head_sizes(model)) > 1:
        attention.backend = None

    turn_off_other_media(model)
