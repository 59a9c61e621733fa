"""The probe alone. tests/plugin/adopt/test_models.py serves such models."""

from types import SimpleNamespace

import pytest
import transformers

from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.adopt.transformers_head import keep_what_follows_the_head


def probed(architecture, **config):
    config = getattr(transformers, architecture).config_class(architectures=[architecture], **config)
    processor = SimpleNamespace(scale=None, soft_cap=None)
    model_config = SimpleNamespace(trust_remote_code=False)
    keep_what_follows_the_head(SimpleNamespace(config=config, model_config=model_config, logits_processor=processor))
    return processor.scale, processor.soft_cap


@pytest.mark.parametrize(
    ("architecture", "config", "expected"),
    [
        *((f"{name}ForCausalLM", {}, (1, None)) for name in ("Olmo", "Starcoder2", "OPT", "GPTBigCode", "Olmoe")),
        ("Gemma3ForConditionalGeneration", {}, (1, None)),
        ("NanoChatForCausalLM", {}, (1, 15)),
        ("CohereForCausalLM", {"logit_scale": 0.25}, (0.25, None)),
        ("GraniteForCausalLM", {"logits_scaling": 8.0}, (1 / 8, None)),
        ("HyperCLOVAXForCausalLM", {"logits_scaling": 8.0}, (8, None)),
    ],
)
def test_scales_and_caps_are_found(architecture, config, expected):
    assert probed(architecture, **config) == pytest.approx(expected)


def test_a_head_with_further_layers_is_refused():
    with pytest.raises(StartupError, match="around its output head"):
        probed("ModernBertDecoderForCausalLM")
