"""Checks on a processed prompt and its images."""

from typing import Any

from vllm.exceptions import VLLMValidationError

from vllm_gaudi.plugin.frontend.refusal import refusal


def validate_prompt(request: Any, vocabulary: int) -> None:
    if request.resumable:
        raise VLLMValidationError("Streaming input is not supported by vllm_gaudi.")
    if request.prompt_token_ids is None:
        raise refusal("prompt_embeds", "is not supported by vllm_gaudi")
    ids = request.prompt_token_ids
    if request.mm_features:
        ids = list(ids)
        for feature in request.mm_features:
            for first, last in feature.mm_position.extract_embeds_range():
                ids[first : last + 1] = [0] * (last + 1 - first)  # a placeholder need not be in the vocabulary
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise refusal("prompt", f"holds a token id outside the model's vocabulary, 0 to {vocabulary - 1}")


def key_images_by_size(request: Any) -> None:
    """A caller may give two images one uuid. The encoder cache must still tell their sizes apart."""
    for feature in request.mm_features or ():
        feature.identifier += f":{feature.mm_position.get_num_embeds()}"
