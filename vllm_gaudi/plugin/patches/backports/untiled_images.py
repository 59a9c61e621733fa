"""Counts an image that is not cut into tiles as one tile.

For Idefics3 and SmolVLM, vLLM counts none, and then gives the tower no pixels.
"""

import functools
import sys
from collections.abc import Callable

from vllm_gaudi.plugin.patches.patch import patch

_MODULE = "vllm.model_executor.models.idefics3"


@patch("vllm.multimodal.processing.context:BaseProcessingInfo.__init__")
def patch_once_imported(original: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Importing the module takes seconds, which other models should not pay."""
    if _MODULE in sys.modules:
        _install()
    original(*args, **kwargs)


@functools.cache
def _install() -> None:
    patch(f"{_MODULE}:Idefics3ProcessingInfo.get_num_patches")(_at_least_one).install()


def _at_least_one(original: Callable[..., int], *args: object, **kwargs: object) -> int:
    return max(original(*args, **kwargs), 1)
