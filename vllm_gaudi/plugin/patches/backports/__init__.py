"""Mends in vLLM 0.26.0 what 0.36.0 no longer does. This package goes when that version does."""

from vllm_gaudi.plugin.compat import ON_0_26

_MODULES = (
    "chunked_embeddings",
    "grammar_backends",
    "harmony_forced_tools",
    "hybrid_prefix_cache",
    "image_tiles",
    "inner_model_stages",
    "local_store",
    "messages_errors",
    "messages_stop_reason",
    "mtp_layer_count",
    "offloading",
    "options_with_drafts",
    "rank_count",
    "steps_in_flight",
    "token_stream_choices",
    "tokens_after_a_stop",
    "whisper",
)
MODULES = _MODULES if ON_0_26 else ()
