"""Admits `min_p` and `logit_bias` under speculation. vLLM refuses them, since its own sampler leaves them out there."""

from vllm import SamplingParams
from vllm.config import SpeculativeConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.sampling_params:SamplingParams._validate_spec_decode")
def _validate_spec_decode(
    original: Original, params: SamplingParams, speculative_config: SpeculativeConfig | None
) -> None:
    """Those two options are all that the original checks."""
