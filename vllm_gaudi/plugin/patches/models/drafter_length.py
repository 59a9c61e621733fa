"""Keeps the server's context when a drafter's is shorter. 0.36.0 cuts it, since its own runner cannot stop drafting."""

from vllm.config import VllmConfig

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.config:VllmConfig._limit_max_model_len_to_draft", on_0_26=False)
def keep_the_length(original: Original, config: VllmConfig) -> None:
    """Our runner lets a request go on without drafts."""
