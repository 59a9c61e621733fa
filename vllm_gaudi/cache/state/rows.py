"""Keeps the states of all state layers by row, and their snapshots, and cuts each step's tokens for them."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import torch

from vllm_gaudi.cache.state.layer import LayerState
from vllm_gaudi.cache.state.mixed import STATE_OF_DECODES, STATE_OF_RUN, MixedState, RunStart, StateRun
from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.compile.compiler import Compiler, share
from vllm_gaudi.ops.recurrence import CHUNK
from vllm_gaudi.step.buckets import Buckets, round_up
from vllm_gaudi.step.layout import Filled, Layout, StateRows
from vllm_gaudi.step.opaque import Stored
from vllm_gaudi.step.shapes import KernelCall
from vllm_gaudi.step.types import MOST_SAVED, FlatBatch, Run, SnapshotUse

LONG_CALL = 8 * CHUNK  # each size is a graph of its own, since the chunks within it follow one another
IN_PLACE_BYTES = 32 << 20  # of a layer's states. Fewer stay on the chip, so gathering them costs little.
_NO_SNAPSHOTS = SnapshotUse(0, {})


class RowState:
    """It need not hear of admission: a request starts at position 0, which clears its row, or from a snapshot."""

    def __init__(self, layers: Sequence[LayerState], buckets: Buckets, compiler: Compiler) -> None:
        limits = buckets.limits
        rows = buckets.spare_row + 1
        self.layers = layers
        self.buckets = buckets
        self.sizes = (CHUNK, LONG_CALL) if limits.longest_chunk > LONG_CALL // 2 else (CHUNK,)
        self.snapshot_count = 0
        self._compiler = compiler
        for layer in layers:
            spec = layer.spec
            is_large = spec.recurrence and spec.row_bytes * buckets.spare_row >= IN_PLACE_BYTES
            if is_large and compiler.device.kernels.in_place_state and not limits.drafts:
                layer.spec = replace(spec, in_place_from=buckets.spare_row // 2 + 1)
            layer.states = self._zeros(spec, rows)
            if limits.drafts:
                inputs = compiler.buffer((rows, limits.decode_query_len, spec.channels + spec.gates), spec.dtype)
                layer.pending = (inputs, compiler.buffer((rows,), torch.int32))
            share(*layer.weights)
        if limits.shares_blocks:
            self.allocate_snapshots(1)

    def connect(self, layout: Layout) -> None:
        specs = dict.fromkeys(layer.spec for layer in self.layers)
        by_spec = {spec: MixedState(spec, layout, self._compiler) for spec in specs}
        for layer in self.layers:
            layer.opaque = by_spec[layer.spec]

    @property
    def snapshot_bytes(self) -> int:
        return sum(layer.spec.row_bytes for layer in self.layers)

    def allocate_snapshots(self, count: int) -> None:
        """They are numbered from 1."""
        self.snapshot_count = count
        for layer in self.layers:
            layer.snapshots = self._zeros(layer.spec, 1 + count)

    def _zeros(self, spec: StateSpec, count: int) -> Stored:
        forms = zip(spec.state_shapes, spec.state_dtypes, strict=True)
        return tuple(self._compiler.buffer((count, *shape), dtype) for shape, dtype in forms)

    def cut(self, batch: FlatBatch) -> tuple[tuple[KernelCall, ...], list[Filled]]:
        """Gives the calls, and the records of their sections."""
        calls = []
        records: list[Filled] = []
        decodes = batch.decodes
        if len(decodes.rows):
            width = batch.decode_query_len
            calls.append(KernelCall(STATE_OF_DECODES, width * round_up(self.buckets.rows, len(decodes.rows)), 0))
            records.append(StateRows(decodes.rows.repeat(width), decodes.firsts.repeat(width)))
        for chunk in batch.chunks:
            loaded, saved = batch.snapshots.get(chunk.row, _NO_SNAPSHOTS)
            for size, run in _runs(chunk, sorted(saved)):
                calls.append(KernelCall(STATE_OF_RUN, size, 0))
                records.append(RunStart([run.row], [run.start], [loaded if run.start == chunk.start else 0]))
                records.append(StateRun([run.first_token], [run.length], [saved.get(run.end, 0)]))
        return tuple(calls), records

    def families(self) -> list[list[KernelCall]]:
        """Gives all that can occur, by family."""
        width = self.buckets.limits.decode_query_len
        decodes = [KernelCall(STATE_OF_DECODES, width * rows, 0) for rows in self.buckets.rows]
        return [decodes, [KernelCall(STATE_OF_RUN, size, 0) for size in self.sizes]]

    def most_records(self) -> int:
        limits = self.buckets.limits
        short_runs = limits.max_rows * (1 + MOST_SAVED * limits.shares_blocks)
        return self.buckets.rows[-1] * limits.decode_query_len + 2 * (limits.max_tokens // CHUNK + short_runs)


def _runs(chunk: Run, stops: Sequence[int]) -> Iterator[tuple[int, Run]]:
    """Gives the size of each call, and its tokens. One ends at each of the `stops`, which are positions."""
    for start, stop in pairwise((chunk.start, *stops, chunk.end)):
        while start < stop:
            size = LONG_CALL if stop - start > LONG_CALL // 2 else CHUNK
            run = chunk.slice(start - chunk.start, min(size, stop - start))
            yield size, run
            start = run.end
