"""Makes up pictures, as vLLM takes them and as transformers does."""

from collections.abc import Iterator

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor
from vllm.config import ModelConfig

_SIZES = ((320, 96), (96, 320))  # narrow, so that a tiled tower has few tiles
_MESSAGES = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe this picture."}]}]


def image_prompts(model: ModelConfig) -> Iterator[tuple[dict[str, object], dict[str, Tensor]]]:
    """Gives two images under the same text."""
    options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    processor = AutoProcessor.from_pretrained(model.model, **options)
    text = processor.apply_chat_template(_MESSAGES, add_generation_prompt=True)
    token_ids = processor.tokenizer.encode(text, add_special_tokens=False)
    sizing = model.get_multimodal_config().mm_processor_kwargs or {}
    for size in _SIZES:
        blotches = np.random.default_rng(size).integers(256, size=(6, 6, 3), dtype=np.uint8)
        image = Image.fromarray(blotches).resize(size)
        inputs = processor(text=[text], images=[[image]], add_special_tokens=False, return_tensors="pt", **sizing)
        yield {"prompt_token_ids": token_ids, "multi_modal_data": {"image": image}}, dict(inputs)
