"""Looks over the operator's variables once, before anything slow starts."""

import os

from vllm_gaudi.config.bucket_file import read_bucket_file
from vllm_gaudi.config.ignored import ignored_warning
from vllm_gaudi.config.settings import Settings


def review(settings: Settings) -> list[str]:
    """Gives warnings about variables that are set in vain. A bad bucket file raises."""
    if settings.bucket_file:
        read_bucket_file(settings.bucket_file)
    return [warning for warning in (ignored_warning(os.environ), _overridden(settings)) if warning]


def _overridden(settings: Settings) -> str | None:
    ranges = list(settings.ranges)
    if settings.bucket_file:
        strategies = {"VLLM_BUCKETING_STRATEGY": settings.strategy, "VLLM_EXPONENTIAL_BUCKETING": settings.exponential}
        names = [name for name, value in strategies.items() if value is not None] + ranges
        return f"VLLM_BUCKETING_FROM_FILE overrides {', '.join(names)}." if names else None
    if settings.bucket_strategy == "exp" and ranges:
        return f"The exp strategy ignores {', '.join(ranges)}; choose lin or pad."
    return None
