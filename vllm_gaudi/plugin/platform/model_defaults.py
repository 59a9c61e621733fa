"""Corrects what vLLM has set for some kinds of model, mostly with its own runner in mind."""

from typing import TYPE_CHECKING, Any

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.platform.images import turn_off_other_media

if TYPE_CHECKING:
    from vllm.config import VllmConfig


def undo_defaults_for_gpus(config: "VllmConfig") -> None:
    model = config.model_config
    attention = config.attention_config

    if attention.backend and attention.backend.name == "TRITON_ATTN" and len(vllm_version.head_sizes(model)) > 1:
        attention.backend = None

    if not model.is_encoder_decoder:
        turn_off_other_media(model)

    _describe_indexers(model.hf_text_config)
    speculation = config.speculative_config
    if speculation and speculation.method == "mtp" and hasattr(model.hf_text_config, "index_topk"):
        _describe_indexers(speculation.draft_model_config.hf_text_config)
        speculation.enforce_eager = None  # by which 0.26.0 turns this head's CUDA graphs off


def _describe_indexers(text: Any) -> None:
    """transformers goes by `indexer_types`, and a model that has them rotates its indexer's neighbouring channels.

    vLLM reads other keys, which a config that transformers has written may lack.
    """
    if kinds := getattr(text, "indexer_types", None):
        if not (getattr(text, "index_topk_pattern", None) or getattr(text, "index_topk_freq", None)):
            text.index_topk_pattern = "".join("S" if kind == "shared" else "F" for kind in kinds)
        text.indexer_rope_interleave = getattr(text, "indexer_rope_interleave", True)
