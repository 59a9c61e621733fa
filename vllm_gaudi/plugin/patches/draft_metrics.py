"""Counts only the drafts that were really verified.

Target: `Scheduler.update_from_output` and `make_spec_decoding_stats`.
Reason: under async scheduling vLLM takes every request to have had all its drafts, even where no n-gram matched.
Versions: 0.26.0. Speculation is refused on 0.35.0.
Remove when: a runner's output can say how many drafts there were.
"""

import functools
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    if not installed.serves_speculation or getattr(Scheduler.make_spec_decoding_stats, "gaudi_patch", False):
        return
    original_update = vars(Scheduler)["update_from_output"]
    original_stats = vars(Scheduler)["make_spec_decoding_stats"]

    @functools.wraps(original_update)
    def update_from_output(self: Any, scheduler_output: Any, model_runner_output: Any) -> Any:
        scheduler_output.num_invalid_spec_tokens = getattr(model_runner_output, "missing_drafts", None)
        return original_update(self, scheduler_output, model_runner_output)

    @functools.wraps(original_stats)
    def make_spec_decoding_stats(self: Any, stats: Any, **counts: Any) -> Any:
        missing = (counts["num_invalid_spec_tokens"] or {}).get(counts["request_id"], 0)
        return stats if missing == counts["num_draft_tokens"] else original_stats(self, stats, **counts)

    make_spec_decoding_stats.gaudi_patch = True  # type: ignore[attr-defined]
    Scheduler.update_from_output = update_from_output
    Scheduler.make_spec_decoding_stats = make_spec_decoding_stats
