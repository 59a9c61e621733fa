"""Looks at a video's header, before any of it is decoded."""

import io
from typing import Any

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal

# FFmpeg also reads playlists, which would have it open other files and addresses.
_SIGNS = ((4, b"ftyp"), (0, b"\x1a\x45\xdf\xa3"), (8, b"AVI "))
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
