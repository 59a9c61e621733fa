"""Looks at a video's header before any of it is decoded, and at its times once it is processed."""

import io
from collections.abc import Mapping
from typing import Any

from vllm.config import ModelConfig

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.platform.images import VIDEO_GRID

# FFmpeg also reads playlists, which would have it open other files and addresses.
_SIGNS = ((4, b"ftyp"), (0, b"\x1a\x45\xdf\xa3"), (8, b"AVI "))
_SECONDS = "second_per_grid_ts"  # among a video's inputs: the time from one frame to the next
_FRAMES_A_SECOND = 2  # that vLLM's samplers take, unless they are told


def decoded_pixels(data: bytes, most_frames: int, options: dict[str, Any]) -> int:
    """Gives the most that vLLM would keep of it under these options for reading."""
    import cv2
    from cv2 import videoio_registry

    if not any(data.startswith(sign, place) for place, sign in _SIGNS):
        raise refusal("video", "must be an MP4, MOV, MKV, WebM or AVI file")
    reader: Any = io.BytesIO(data)
    video = cv2.VideoCapture(reader, videoio_registry.getStreamBufferedBackends()[0], [])
    try:
        names = (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT, cv2.CAP_PROP_FRAME_COUNT, cv2.CAP_PROP_FPS)
        width, height, frames, rate = map(video.get, names)
    finally:
        video.release()
    if min(width, height, frames, rate) <= 0:
        raise refusal("video", "cannot be read, or does not state its size and length")
    if frames * width * height > limits.MAX_VIDEO_PIXELS:
        raise refusal("video", f"may have at most {limits.MAX_VIDEO_PIXELS} pixels in all its frames")
    by_rate = frames / rate * max(_FRAMES_A_SECOND, options.get("fps", 0))
    kept = min(frames, max(most_frames, by_rate)) if most_frames > 0 else frames
    return int(kept * width * height)


def require_known_positions(inputs: Mapping[str, Any], model: ModelConfig) -> None:
    """Where a frame's position follows its time, a slow video could reach past the rotary table."""
    rate = getattr(model.hf_config.vision_config, "tokens_per_second", 0)
    videos = [video for video in inputs["mm_kwargs"].get("video", ()) if _SECONDS in video]
    spans = [int(video[VIDEO_GRID].data[0]) * float(video[_SECONDS].data) for video in videos]
    most = model.hf_text_config.max_position_embeddings  # the table has four times as many
    if not (all(span >= 0 for span in spans) and sum(spans) * rate <= most):
        raise refusal("video", f"may last at most {most // max(rate, 1)} seconds, with any others of the prompt")
