"""Counts the MTP layers of a Qwen3.5 checkpoint, which has that number in its text model's config."""

from transformers import PreTrainedConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.config:SpeculativeConfig.hf_config_override")
def _hf_config_override(original: Original, *args: object, **kwargs: object) -> PreTrainedConfig:
    drafter: PreTrainedConfig = original(*args, **kwargs)
    if hasattr(drafter, "n_predict") and drafter.n_predict is None:
        drafter.update({"n_predict": getattr(drafter.get_text_config(), "mtp_num_hidden_layers", None) or None})
    return drafter
