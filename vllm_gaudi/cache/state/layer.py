"""Defines state as a decoder layer sees it.

Like attention, it is traced into a card's decode graph, and otherwise hidden.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from vllm_gaudi.cache.state.drafts import Unverified, advance_with_drafts
from vllm_gaudi.cache.state.mixed import MixedState
from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import STATE_ROWS
from vllm_gaudi.step.opaque import Stored


class LayerState:
    """A module takes part by holding one as its attribute `recurrent`."""

    # `RowState` sets these.
    states: Stored
    pending: Stored = ()  # under speculation: the fields of `Unverified`
    snapshots: Stored = ()  # with a prefix cache: like the states, with an entry for each snapshot
    opaque: MixedState  # shared by all layers of this spec

    def __init__(self, spec: StateSpec, weights: Sequence[Tensor]) -> None:
        self.spec = spec
        self.weights = tuple(weights)

    def __call__(self, inputs: Tensor) -> Tensor:
        """Turns [tokens, channels + gates] into [tokens, result size]."""
        step = current_step()
        if not step.block_ranges:
            return self.opaque.call_with(inputs, self.states, self.pending, self.snapshots, self.weights)
        listed = STATE_ROWS.read(step.buffer, step.token_range + step.record_offsets[-1])
        if self.pending:
            pending = Unverified(self.pending[0], self.pending[1])
            return advance_with_drafts(self.spec, inputs, listed, step.positions, self.states, pending, self.weights)
        return self.spec.advance_decodes(inputs, listed.rows, listed.positions, self.states, self.weights)


def state_layers(module: nn.Module) -> list[LayerState]:
    held = (getattr(child, "recurrent", None) for child in module.modules())
    return [layer for layer in held if isinstance(layer, LayerState)]
