"""Times several programs in turns, so that a change in the machine's speed falls on all."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

Work = TypeVar("Work")


def median_seconds(runs: Mapping[str, Callable[[Work], object]], rounds: Sequence[Work]) -> dict[str, float]:
    """Each round has its own work, so that no cache helps. The first is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for work in rounds:
        for name, run in runs.items():
            started = time.perf_counter()
            run(work)
            seconds[name].append(time.perf_counter() - started)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}
