"""Keeps a tower that is left out from being quantized.

Both versions still build its layers, without contents. A format that we do not serve there would stop the start.
"""

import contextlib
from collections.abc import Iterator

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.quantization.names import IS_LEFT_OUT


@patch("vllm.model_executor.models.utils:no_init_weights")
@contextlib.contextmanager
def no_init_weights(original: Original, *args: object, targets: object = None, **kwargs: object) -> Iterator[None]:
    """With `targets`, the language model is built within it too."""
    before = IS_LEFT_OUT.set(targets is None)
    try:
        with original(*args, targets=targets, **kwargs):
            yield
    finally:
        IS_LEFT_OUT.reset(before)
