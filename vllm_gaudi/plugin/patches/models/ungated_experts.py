"""Lets a model have experts without a gate, which vLLM refuses on any platform but its own."""

from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.model_executor.layers.fused_moe.config:FusedMoEConfig.__post_init__")
def post_init(original: Original, config: FusedMoEConfig) -> None:
    """That refusal is its last step, so the config is whole by then."""
    try:
        original(config)
    except NotImplementedError as refusal:
        if "is_act_and_mul" not in str(refusal):
            raise
