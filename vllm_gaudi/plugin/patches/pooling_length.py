"""Lets a text of exactly --max-model-len tokens be pooled in chunks.

Target: `Scheduler.__init__`.
Reason: it keeps the last position free for a sampled token, so such a text would wait for ever.
Versions: 0.26.0. On 0.35.0 this changes nothing.
Remove when: 0.26.0 is no longer supported.
"""

import functools
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler


def apply() -> None:
    original = vars(Scheduler)["__init__"]
    if getattr(original, "gaudi_pooling_length", False):
        return

    @functools.wraps(original)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        if self.vllm_config.model_config.runner_type == "pooling":
            self.num_sampled_tokens_per_step = 0

    __init__.gaudi_pooling_length = True  # type: ignore[attr-defined]
    Scheduler.__init__ = __init__
