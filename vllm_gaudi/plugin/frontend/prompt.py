"""Checks a processed prompt and its images."""

from itertools import compress, pairwise

from vllm.config import ModelConfig
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.inputs import PlaceholderRange
from vllm.v1.engine import EngineCoreRequest

from vllm_gaudi.plugin.frontend.refusal import refusal


def validate_prompt(request: EngineCoreRequest, model: ModelConfig) -> None:
    vocabulary = model.get_vocab_size()
    if request.resumable:
        raise VLLMValidationError("Streaming input is not supported by vllm_gaudi.")
    ids = request.prompt_token_ids or []
    if request.prompt_is_token_ids:
        ids = list(compress(ids, request.prompt_is_token_ids))
    if request.mm_features and not model.is_encoder_decoder:  # whose places are in the encoder's prompt
        if any(feature.modality == "prompt_embeds" for feature in request.mm_features):
            raise refusal("prompt_embeds", "cannot be a part of a chat with a model that takes images")
        ids = list(ids)
        for feature in request.mm_features:
            for first, last in feature.mm_position.extract_embeds_range():
                ids[first : last + 1] = [0] * (last + 1 - first)  # a placeholder need not be in the vocabulary
    if ids and not 0 <= min(ids) <= max(ids) < vocabulary:
        raise refusal("prompt", f"holds a token id outside the model's vocabulary, 0 to {vocabulary - 1}")


def separate_images(request: EngineCoreRequest) -> None:
    """Neighbouring images may share a token of text, as Gemma 3's do. It is given to the later one.

    Otherwise a request would hold one image while it waits for room for the next, and several would wait for ever.
    """
    for earlier, later in pairwise(request.mm_features or ()):
        place = earlier.mm_position
        length = later.mm_position.offset - place.offset
        if length >= place.length:
            continue
        if place.is_embed is None or place.is_embed[length:].any():
            raise refusal("prompt", "has two images in one place")
        earlier.mm_position = PlaceholderRange(place.offset, length, place.is_embed[:length])
