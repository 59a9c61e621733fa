"""Lists the flags that only affect speed elsewhere, and are accepted here without their effect."""

from typing import TYPE_CHECKING, NamedTuple

from vllm_gaudi.config.lazy_mode import LAZY_MODE, typed_lazy_mode
from vllm_gaudi.config.review import notes_on_variables
from vllm_gaudi.plugin.platform.review.inc import notes_on_inc
from vllm_gaudi.plugin.platform.review.words import as_flag, default_of, is_set

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

_NO_GRAPHS = "compile mode captures no graphs"
_WITHOUT_EFFECT = {
    "kv_sharing_fast_prefill": "prompts run through every layer, which gives the same answers more slowly",
    "mm_encoder_tp_mode": "the tower's weights are split among the cards, which gives the same answers",
    "max_cudagraph_capture_size": _NO_GRAPHS,
    "cudagraph_capture_sizes": _NO_GRAPHS,
}


class Change(NamedTuple):
    field: str
    value: object
    note: str


def changes_to(flags: "EngineArgs") -> list[Change]:
    changes = [
        Change(name, default_of(flags, name), f"{as_flag(name, getattr(flags, name))}: No effect; {reason}.")
        for name, reason in _WITHOUT_EFFECT.items()
        if is_set(flags, name)
    ]
    if flags.enforce_eager and typed_lazy_mode():
        note = f"--enforce-eager: No effect, since lazy mode compiles under it too. Unset {LAZY_MODE} to run op by op."
        changes.append(Change("enforce_eager", False, note))
    return changes


def notes_on(flags: "EngineArgs", config: "VllmConfig | None") -> list[str]:
    """The flags are as they were typed. There is no config if they were refused."""
    of_flags = [change.note for change in changes_to(flags)]
    return [*notes_on_variables(), *of_flags, *(notes_on_inc(flags, config) if config else ())]
