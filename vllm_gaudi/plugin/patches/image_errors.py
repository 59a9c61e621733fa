"""Gives a 400 for an image that cannot be read or processed, and for a request's own options for the processor.

Target: `ImageMediaIO.load_bytes` and `BaseRenderer._process_multimodal`.
Reason: PIL and the processors raise errors of many types, and vLLM answers most with a 500. A request's options can
    give images a size that was not warmed up, or that the tower does not take, which would end the engine. And its
    options for reading a file are not in the image's hash, so the next request would get the same pixels.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM reports these as the client's errors, and lets a platform refuse such options.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import ImageMediaIO
from vllm.renderers.base import BaseRenderer

from vllm_gaudi.plugin.frontend.refusal import refusal


def apply() -> None:
    original_load = vars(ImageMediaIO)["load_bytes"]
    original_process = vars(BaseRenderer)["_process_multimodal"]
    if getattr(original_process, "gaudi_patch", False):
        return

    @functools.wraps(original_process)
    def process(
        self: Any, prompt: Any, mm_data: Any, mm_uuids: Any, mm_processor_kwargs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if mm_processor_kwargs:
            raise refusal("mm_processor_kwargs", "cannot be set by a request. The server takes --mm-processor-kwargs")
        with _as_the_clients_error("The prompt and its images cannot be processed"):
            return original_process(self, prompt, mm_data, mm_uuids, mm_processor_kwargs, *args, **kwargs)

    @functools.wraps(original_load)
    def load_bytes(self: Any, data: bytes) -> Any:
        with _as_the_clients_error("An image cannot be read"):
            image = original_load(self, data)
        options = (self.image_mode, tuple(self.rgba_background_color))
        if options != ("RGB", (255, 255, 255)):
            image.original_bytes += repr(options).encode()  # which are hashed
        return image

    process.gaudi_patch = True  # type: ignore[attr-defined]
    BaseRenderer._process_multimodal = process
    ImageMediaIO.load_bytes = load_bytes


@contextlib.contextmanager
def _as_the_clients_error(problem: str) -> Iterator[None]:
    try:
        yield
    except VLLMValidationError:
        raise
    except Exception as error:
        cause = " ".join(str(error.__cause__ or error).split())[:500]  # vLLM's own text can quote the whole input
        raise VLLMValidationError(f"{problem}: {cause}") from error
