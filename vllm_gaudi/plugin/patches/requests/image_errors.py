"""Gives a 400 for an image, video or clip that cannot be read or processed, and checks a request's options for that.

PIL and the processors raise errors of many types, and both versions answer most with a 500. A request's options can
give images a size that was not warmed up, or that the tower does not take, which would end the engine. And its options
for reading a file are not in the image's hash, so the next request would get the same pixels.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes

from vllm_gaudi.errors import is_out_of_memory
from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.processor_options import check_options, require_warm_sizes
from vllm_gaudi.plugin.frontend.videos import require_known_positions
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.renderers.base:BaseRenderer._process_multimodal")
def process(
    original: Original,
    renderer: Any,
    prompt: object,
    mm_data: Mapping[str, object],
    mm_uuids: object,
    mm_processor_kwargs: object,
    *args: object,
    **kwargs: object,
) -> object:
    if mm_processor_kwargs:
        check_options(mm_processor_kwargs)
    with _as_the_clients_error("The prompt and its media cannot be processed"):
        inputs = original(renderer, prompt, mm_data, mm_uuids, mm_processor_kwargs, *args, **kwargs)
    if mm_processor_kwargs or "video" in mm_data:
        require_warm_sizes(inputs, companion(renderer, "most_tokens", lambda: _most_image_tokens(renderer.config)))
    if "video" in mm_data:
        require_known_positions(inputs, renderer.config.model_config)
    return inputs


def _most_image_tokens(config: VllmConfig) -> int:
    from vllm.multimodal.encoder_budget import MultiModalBudget

    return MultiModalBudget(config, MULTIMODAL_REGISTRY).mm_max_toks_per_item.get("image", 0)


def _failing_with(problem: str) -> Original:
    def load(original: Original, *args: object) -> object:
        with _as_the_clients_error(problem):
            return original(*args)

    return load


_load_video = _failing_with("A video cannot be read")
_load_audio = _failing_with("A clip of audio cannot be read")
video_file = patch("vllm.multimodal.media:VideoMediaIO.load_bytes")(_load_video)
video_frames = patch("vllm.multimodal.media:VideoMediaIO.load_base64")(_load_video)
audio_file = patch("vllm.multimodal.media:AudioMediaIO.load_bytes")(_load_audio)
audio_text = patch("vllm.multimodal.media:AudioMediaIO.load_base64")(_load_audio)


@patch("vllm.multimodal.media:ImageMediaIO.load_bytes")
def load_bytes(original: Original, reader: ImageMediaIO, data: bytes) -> MediaWithBytes:
    with _as_the_clients_error("An image cannot be read"):
        image = original(reader, data)
    options = (reader.image_mode, tuple(reader.rgba_background_color))
    if options != ("RGB", (255, 255, 255)):
        image.original_bytes += repr(options).encode()  # which are hashed
    return image


@contextlib.contextmanager
def _as_the_clients_error(problem: str) -> Iterator[None]:
    try:
        yield
    except VLLMValidationError:
        raise
    except Exception as error:
        cause = error.__cause__ or error  # vLLM's own text can quote the whole input
        if is_out_of_memory(cause):
            raise MemoryError(f"{problem}: the server is out of memory.") from error
        raise VLLMValidationError(f"{problem}: {' '.join(str(cause).split())[:500]}") from error
