"""Runs state layers in a mixed step, with a launch for all decodes, and then one for each part of each chunk."""

from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.cache.state.drafts import Unverified, advance_with_drafts
from vllm_gaudi.cache.state.spec import StateSpec, read_states, write_states
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import STATE_ROWS, TOKENS, Column, Layout, Section, offset_after
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import CallType, KernelCall, MixedShape


class RunStart(NamedTuple):
    """Says whose state a run advances, and from where."""

    row: Column
    position: Column
    loaded: Column  # the snapshot that it starts from, or 0 for the row's own state


class StateRun(NamedTuple):
    """Holds the tokens by which one row's state is advanced."""

    first_token: Column
    length: Column
    saved: Column  # the snapshot that also gets the new state. Nothing reads snapshot 0.


RUN_START = Section(RunStart, lambda buckets: (buckets.spare_row, 0, 0))
STATE_RUN = Section(StateRun, lambda buckets: (0, 1, 0))
STATE_OF_DECODES = CallType("state of decodes", lambda tokens, _: [(STATE_ROWS, tokens)])
STATE_OF_RUN = CallType("state of a run", lambda tokens, _: [(RUN_START, 1), (STATE_RUN, 1)])


class MixedState(Opaque):
    """Inputs and results pass through buffers of fixed size, as attention's do. Their last row takes the padding."""

    def __init__(self, spec: StateSpec, layout: Layout, compiler: Compiler) -> None:
        super().__init__((spec.result_size,))
        most_tokens = layout.buckets.most_tokens
        self._spec = spec
        self._spare_token = most_tokens
        self._tokens_offset = layout.tokens_offset
        self._state_count = len(spec.state_shapes)
        self._pending_count = len(Unverified._fields) if layout.buckets.limits.drafts else 0
        self._index_range = compiler.index_range
        self._inputs = compiler.buffer((most_tokens + 1, spec.channels + spec.gates), spec.dtype)
        self._results = self._inputs.new_zeros(most_tokens + 1, spec.result_size)
        self._decodes = compiler.compile(self._advance_decodes)
        self._run = compiler.compile(self._advance_run)

    def call_with(self, inputs: Tensor, states: Stored, pending: Stored, snapshots: Stored, weights: Stored) -> Tensor:
        """The op takes the three in one row, which `run` parts again."""
        inputs = self._inputs.index_copy_(0, current_step().token_range, inputs)
        return self.call(inputs, states + pending + snapshots, weights)

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        step = current_step()
        shape = step.shape
        calls = shape.state_calls if isinstance(shape, MixedShape) else [KernelCall(STATE_OF_DECODES, shape.tokens, 0)]
        weights = tuple(weight for weight in extras if weight is not None)
        states = stored[: self._state_count]
        pending = stored[self._state_count :][: self._pending_count]
        snapshots = stored[self._state_count + self._pending_count :]
        offset = step.record_offsets[-1]
        for call in calls:
            common = (inputs, states, pending, weights, step.buffer, offset)
            if call.type is STATE_OF_DECODES:
                offset = self._decodes(*common, self._index_range(call.queries, "queries"))
            else:
                offset = self._run(*common, snapshots, call.queries)
        return self._results[: shape.tokens]

    # What follows is traced.

    def _advance_decodes(
        self,
        inputs: Tensor,
        states: Stored,
        pending: Stored,
        weights: Stored,
        buffer: Tensor,
        offset: Tensor,
        token_range: Tensor,
    ) -> Tensor:
        """Its padding may cover the first tokens of chunks, whose own calls then write over those results."""
        records = token_range + offset
        listed = STATE_ROWS.read(buffer, records)
        inputs = inputs.index_select(0, token_range)
        if pending:
            positions = TOKENS.read(buffer, token_range + self._tokens_offset).positions
            output = advance_with_drafts(self._spec, inputs, listed, positions, states, Unverified(*pending), weights)
        else:
            output = self._spec.advance_decodes(inputs, listed.rows, listed.positions, states, weights)
        self._results.index_copy_(0, token_range, output)
        return offset_after(records)

    def _advance_run(
        self,
        inputs: Tensor,
        states: Stored,
        pending: Stored,
        weights: Stored,
        buffer: Tensor,
        offset: Tensor,
        snapshots: Stored,
        size: int,
    ) -> Tensor:
        row, position, loaded = RUN_START.read(buffer, offset)
        first_token, length, saved = STATE_RUN.read(buffer, offset + 1)
        places = torch.arange(size, device=buffer.device)
        token_indexes = torch.where(places < length, places + first_token, self._spare_token)
        before = read_states(states, row, position)
        if snapshots:
            pairs = zip(read_states(snapshots, loaded, position), before, strict=True)
            before = [torch.where(loaded > 0, of_snapshot, own) for of_snapshot, own in pairs]
        output, after = self._spec.advance_run(inputs.index_select(0, token_indexes), length, before, weights)
        write_states(states, row, after)
        if snapshots:
            write_states(snapshots, saved, after)
        if pending:  # the next step finds none of them accepted
            Unverified(*pending).positions.index_copy_(0, row.long(), position + length)
        self._results.index_copy_(0, token_indexes, output)
        return offset + 2
