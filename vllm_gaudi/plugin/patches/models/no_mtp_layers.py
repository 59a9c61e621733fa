"""Lets a drafter whose config counts 0 MTP layers reach our refusal. vLLM divides by that count."""

from transformers import PreTrainedConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.config:SpeculativeConfig.hf_config_override")
def _hf_config_override(original: Original, *args: object, **kwargs: object) -> PreTrainedConfig:
    drafter: PreTrainedConfig = original(*args, **kwargs)
    if getattr(drafter, "n_predict", None) == 0:
        drafter.update({"n_predict": None})
    return drafter
