"""Says how far a long part of start-up is, in lines that a plain log can hold."""

import time

from vllm_gaudi.log import logger

SECONDS_BETWEEN_LINES = 10


class ProgressLog:
    def __init__(self, doing: str, total: int, shown: bool = True) -> None:
        self.total = total
        self._doing = doing
        self._shown = shown
        self._done = 0
        self._started = time.perf_counter()
        self._last_line = self._started
        if shown:
            logger.info("%s: %d steps.", doing, total)

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def advance(self, steps: int = 1) -> None:
        self._done += steps
        now = time.perf_counter()
        if self._shown and self._done < self.total and now - self._last_line >= SECONDS_BETWEEN_LINES:
            self._last_line = now
            left = self.seconds / self._done * (self.total - self._done)
            logger.info("%s: %d of %d steps, about %.0f s left.", self._doing, self._done, self.total, left)
