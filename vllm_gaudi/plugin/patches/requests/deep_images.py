"""Scales a grey image of more than 8 bits as a viewer does.

Both versions leave that to Pillow, which clips at 255, so that a PNG of 16 bits becomes a white page.
"""

import numpy as np
from PIL import Image

from vllm_gaudi.plugin.patches.patch import Original, patch


def _normalize(original: Original, image: Image.Image) -> Image.Image:
    has_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    image = original(image)
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.nan_to_num(np.asarray(image, np.float32))
    white = 2**16 - 1 if has_16_bits and image.mode != "F" else _usual_white(image.mode, values)
    grey = Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))
    if "transparency" in image.info:  # the one value that is clear
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def _usual_white(mode: str, values: np.ndarray) -> int:
    """Integers of 32 bits and floats do not say what their range is, so they get the usual one that holds them."""
    usual = (1, 2**8 - 1, 2**16 - 1) if mode == "F" else (2**8 - 1, 2**16 - 1)
    brightest = values.max()
    return next((white for white in usual if brightest <= white), 2**31 - 1)


from_a_file = patch("vllm.multimodal.media.image:normalize_image")(_normalize)
from_the_caller = patch("vllm.multimodal.parse:normalize_image")(_normalize)
