"""Says which of the operator's variables are set in vain."""

import contextlib
import os

from vllm_gaudi.config.ignored import ignored_notes
from vllm_gaudi.config.lazy_mode import LAZY_MODE, typed_lazy_mode
from vllm_gaudi.config.settings import Settings, current_settings
from vllm_gaudi.errors import StartupError


def notes_on_variables() -> list[str]:
    notes = ignored_notes({**os.environ, LAZY_MODE: typed_lazy_mode() or ""})
    with contextlib.suppress(StartupError):  # which is an obstacle, and no note
        notes += _on_buckets(current_settings())
    return notes


def _on_buckets(settings: Settings) -> list[str]:
    ranges = list(settings.ranges)
    if settings.bucket_file:
        strategies = {"VLLM_BUCKETING_STRATEGY": settings.strategy, "VLLM_EXPONENTIAL_BUCKETING": settings.exponential}
        names = [name for name, value in strategies.items() if value is not None] + ranges
        return [f"{' '.join(names)}: No effect; VLLM_BUCKETING_FROM_FILE sets the buckets."] if names else []
    if settings.bucket_strategy == "exp" and ranges:
        return [
            f"{' '.join(ranges)}: No effect; the exp strategy, or VLLM_EXPONENTIAL_BUCKETING=true, takes no ranges."
        ]
    return []
