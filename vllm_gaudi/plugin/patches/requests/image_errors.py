"""Gives a 400 for an image that cannot be read or processed, and for a request's own options for the processor.

PIL and the processors raise errors of many types, and both versions answer most with a 500. A request's options can
give images a size that was not warmed up, or that the tower does not take, which would end the engine. And its options
for reading a file are not in the image's hash, so the next request would get the same pixels.
"""

import contextlib
from collections.abc import Iterator

from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import ImageMediaIO, MediaWithBytes

from vllm_gaudi.errors import is_out_of_memory
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.renderers.base:BaseRenderer._process_multimodal")
def process(
    original: Original,
    renderer: object,
    prompt: object,
    mm_data: object,
    mm_uuids: object,
    mm_processor_kwargs: object,
    *args: object,
    **kwargs: object,
) -> object:
    if mm_processor_kwargs:
        raise refusal("mm_processor_kwargs", "cannot be set by a request. The server takes --mm-processor-kwargs")
    with _as_the_clients_error("The prompt and its images cannot be processed"):
        return original(renderer, prompt, mm_data, mm_uuids, mm_processor_kwargs, *args, **kwargs)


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
