"""Lets the model's config say whether attention's temperature is tuned. vLLM 0.26.0 and 0.36.0 need it.

vLLM's Llama 4 looks only in the generation config, and otherwise goes by whether --max-model-len is above 32,768.
"""

from vllm.config import ModelConfig

from vllm_gaudi.plugin.patches.patch import Original, patch

_KEY = "attn_temperature_tuning"


@patch("vllm.config.model:ModelConfig.try_get_generation_config")
def with_the_models_own_choice(original: Original, model_config: ModelConfig) -> dict[str, object]:
    generation = original(model_config)
    if hasattr(model_config.hf_text_config, _KEY):
        return {**generation, _KEY: bool(getattr(model_config.hf_text_config, _KEY))}
    return generation
