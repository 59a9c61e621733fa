"""Defines what `--speculative-config` may ask for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from vllm_gaudi.errors import StartupError
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat.settled import present

if TYPE_CHECKING:
    from vllm.config import VllmConfig

NGRAMS: tuple[str, ...] = ("ngram", "ngram_gpu")
HEADS: tuple[str, ...] = ("eagle", "eagle3", "mtp")
MODELS = ("draft_model", *HEADS)
_OTHER_MTP = ("gemma4_mtp", "step3p5_mtp")  # they read the target's cache, or have a layer for each draft
_TO_KEEP_THE_DELAY = {
    "ngram": "name the method ngram_gpu, which drafts alike",
    "draft_model": "pass --async-scheduling",
}


def unsupported_speculation(config: VllmConfig) -> dict[str, object]:
    asked = present(config.speculative_config)
    method = asked.method
    if method not in (*NGRAMS, *MODELS):
        return {f"speculative decoding by {method}": True}
    drafter = asked.draft_model_config  # the target's, for n-grams
    ranks = config.parallel_config.tensor_parallel_size
    is_built_as_mtp = method == "mtp" or drafter.hf_config.model_type.endswith("_mtp")
    return {
        f"the rejection_sample_method {asked.rejection_sample_method}": asked.rejection_sample_method != "standard",
        "a drafter with state layers": method == "draft_model" and drafter.is_hybrid,
        "a drafter without attention": drafter.is_attention_free,
        "a drafter with a tower": method == "draft_model" and drafter.is_multimodal_model,
        "a drafter on fewer ranks than its target": asked.draft_parallel_config.tensor_parallel_size != ranks,
        "a quantized EAGLE drafter": method in ("eagle", "eagle3") and drafter.quantization,
        "MTP from a checkpoint without MTP layers (vLLM takes any DeepSeek-V3 drafter for MTP)": is_built_as_mtp
        and not getattr(drafter.hf_config, "n_predict", True),
        'a draft_model that vLLM builds as MTP, unless the method is "mtp"': is_built_as_mtp
        and method == "draft_model",
        "MTP of another form than DeepSeek-V3's": drafter.hf_config.model_type in _OTHER_MTP,
    }


def require_fitting_head(config: VllmConfig) -> None:
    """vLLM checks a draft model itself."""
    asked = present(config.speculative_config)
    if asked.method not in HEADS:
        return
    head = asked.draft_model_config
    target = config.model_config
    hidden_size = getattr(head.hf_config, "target_hidden_size", None) or head.get_hidden_size()
    for what, theirs, ours in (
        ("vocabulary", head.get_vocab_size(), target.get_vocab_size()),
        ("hidden size", hidden_size, target.get_hidden_size()),
    ):
        if theirs != ours:
            raise StartupError(
                f"The drafter {head.model} does not fit {target.model}: it is made for a {what} of {theirs}, "
                f"and the target's is {ours}."
            )


def say_how_to_keep_the_delay(config: VllmConfig) -> None:
    method = present(config.speculative_config).method
    if method in _TO_KEEP_THE_DELAY and not config.scheduler_config.async_scheduling:
        logger.info("Sampling is not delayed with %s. To keep the delay, %s.", method, _TO_KEEP_THE_DELAY[method])
