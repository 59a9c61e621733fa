"""Makes up pictures, videos and sounds, as vLLM takes them and as transformers does."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor
from transformers import AutoProcessor
from vllm.config import ModelConfig

_SIZES = ((320, 96), (96, 320))  # narrow, so that a tiled tower has few tiles
_FRAMES = 4
# At this rate a video has no more times than columns. Otherwise transformers misplaces the text after it.
_FRAMES_A_SECOND = 8.0


class Item(NamedTuple):
    for_vllm: object
    for_transformers: dict[str, Any]  # the processor's arguments


def rising_tone(number: int, seconds: int, rate: int) -> np.ndarray:
    times = np.arange(seconds * rate, dtype=np.float32) / rate
    return 0.3 * np.sin(600 * (number + 1) * times**2)


def _picture(size: tuple[int, int], seed: int = 0) -> Image.Image:
    blotches = np.random.default_rng((*size, seed)).integers(256, size=(6, 6, 3), dtype=np.uint8)
    return Image.fromarray(blotches).resize(size)


def _image(number: int, processor: Any) -> Item:
    image = _picture(_SIZES[number])
    return Item(image, {"images": [[image]]})


def _video(number: int, processor: Any) -> Item:
    frames = np.stack([np.asarray(_picture(_SIZES[number], frame)) for frame in range(_FRAMES)])
    described = {"fps": _FRAMES_A_SECOND, "total_num_frames": _FRAMES, "frames_indices": list(range(_FRAMES))}
    whole = {"do_sample_frames": False}
    return Item((frames, {**described, **whole}), {"videos": [frames], "video_metadata": [described], **whole})


def _audio(number: int, processor: Any) -> Item:
    rate = processor.feature_extractor.sampling_rate
    clip = rising_tone(number, 1 + number, rate)
    return Item((clip, rate), {"audio": [clip]})


_MAKERS: dict[str, Callable[[int, Any], Item]] = {"image": _image, "video": _video, "audio": _audio}


def media_prompts(model: ModelConfig, modality: str) -> Iterator[tuple[dict[str, object], dict[str, Tensor]]]:
    """Gives two of that kind under the same text."""
    options = {"revision": model.revision, "trust_remote_code": model.trust_remote_code}
    processor = AutoProcessor.from_pretrained(model.model, **options)
    content = [{"type": modality}, {"type": "text", "text": "Describe this."}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    token_ids = processor.tokenizer.encode(text, add_special_tokens=False)
    sizing = model.get_multimodal_config().mm_processor_kwargs or {}
    for number in range(len(_SIZES)):
        item = _MAKERS[modality](number, processor)
        inputs = processor(
            text=[text], add_special_tokens=False, return_tensors="pt", **item.for_transformers, **sizing
        )
        yield {"prompt_token_ids": token_ids, "multi_modal_data": {modality: [item.for_vllm]}}, dict(inputs)
