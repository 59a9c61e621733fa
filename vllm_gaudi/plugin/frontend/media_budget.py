"""Bounds all media of one chat together, since each is fetched and decoded before the prompt's length is known."""

import threading

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal


class MediaBudget:
    def __init__(self) -> None:
        self._bytes = 0
        self._pixels = 0
        self._samples = 0
        self._lock = threading.Lock()

    def spend_fetched_bytes(self, count: int) -> None:
        self._bytes += count
        if self._bytes > limits.MAX_FETCHED_BYTES_OF_CHAT:
            raise refusal("url", f"may give at most {limits.MAX_FETCHED_BYTES_OF_CHAT} bytes for all media of a chat")

    def spend_pixels(self, count: int) -> None:
        with self._lock:
            self._pixels += count
            if self._pixels > limits.MAX_PIXELS_OF_CHAT:
                raise refusal(
                    "messages",
                    f"may have at most {limits.MAX_PIXELS_OF_CHAT} pixels in all their images and kept frames",
                )

    def spend_samples(self, count: int) -> None:
        with self._lock:
            self._samples += count
            if self._samples > limits.MAX_AUDIO_SAMPLES:
                raise refusal("messages", f"may have at most {limits.MAX_AUDIO_SAMPLES} samples in all their audio")


def budget_of_reader(reader: object) -> MediaBudget:
    """Gives that of the chat which it reads for."""
    return getattr(reader, "gaudi_budget", None) or MediaBudget()
