"""Stage 3 has the head work on the final states. It starts the copy of its results, and does not wait for it."""

from collections.abc import Callable, Sequence

from vllm_gaudi.device.base import Device
from vllm_gaudi.step.head import Head, Pending
from vllm_gaudi.step.part import Part, with_own
from vllm_gaudi.step.types import GrammarMask, Hidden


class Sample:
    def __init__(self, head: Head, parts: Sequence[Part], device: Device) -> None:
        self._head = head
        self._parts_after_head = with_own(Part.after_head, parts)
        self._device = device

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None = None) -> tuple[Pending, Callable[[], None] | None]:
        """Gives the results that are under way. If no request gets any, it also gives a way to wait for the step.

        Otherwise the host would launch all chunks of a long prompt at once, and the bridge hold memory for each.
        """
        pending = self._head(hidden, grammar)
        for part in self._parts_after_head:
            part.after_head(hidden.batch)
        return pending, None if pending.requests else self._device.mark()
