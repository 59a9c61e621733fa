"""Keeps the states of all state layers by row, and cuts each step's tokens for them."""

from collections.abc import Sequence
from dataclasses import replace

from vllm_gaudi.cache.state.layer import LayerState
from vllm_gaudi.cache.state.mixed import STATE_OF_DECODES, STATE_OF_RUN, MixedState, StateRun
from vllm_gaudi.compile.compiler import Compiler, share
from vllm_gaudi.ops.recurrence import CHUNK
from vllm_gaudi.step.buckets import Buckets, round_up
from vllm_gaudi.step.layout import Filled, StateRows
from vllm_gaudi.step.shapes import KernelCall
from vllm_gaudi.step.types import FlatBatch

LONG_CALL = 8 * CHUNK  # each size is a graph of its own, since the chunks within it follow one another
IN_PLACE_BYTES = 32 << 20  # of a layer's states. Fewer stay on the chip, so gathering them costs little.


class RowState:
    """It need not hear of admission: a request starts at position 0, also after preemption, and that clears its row."""

    def __init__(self, layers: Sequence[LayerState], buckets: Buckets, compiler: Compiler) -> None:
        self.buckets = buckets
        self.layer_count = len(layers)
        self.sizes = (CHUNK, LONG_CALL) if buckets.limits.longest_chunk > LONG_CALL // 2 else (CHUNK,)
        for layer in layers if compiler.device.kernels.in_place_state else ():
            if layer.spec.recurrence and layer.spec.row_bytes * buckets.spare_row >= IN_PLACE_BYTES:
                layer.spec = replace(layer.spec, in_place_from=buckets.spare_row // 2 + 1)
        specs = dict.fromkeys(layer.spec for layer in layers)
        by_spec = {spec: MixedState(spec, buckets.most_tokens, compiler) for spec in specs}
        for layer in layers:
            layer.opaque = by_spec[layer.spec]
            layer.states = tuple(
                compiler.buffer((buckets.spare_row + 1, *shape), dtype)
                for shape, dtype in zip(layer.spec.state_shapes, layer.spec.state_dtypes, strict=True)
            )
            share(*layer.weights)

    def cut(self, batch: FlatBatch) -> tuple[tuple[KernelCall, ...], list[Filled]]:
        """Gives the calls, and the records of their sections."""
        calls = []
        records: list[Filled] = []
        decodes = batch.decodes
        if len(decodes.rows):
            calls.append(KernelCall(STATE_OF_DECODES, round_up(self.buckets.rows, len(decodes.rows)), 0))
            records.append(StateRows(decodes.rows, decodes.firsts))
        for chunk in batch.chunks:
            done = 0
            while done < chunk.length:
                size = LONG_CALL if chunk.length - done > LONG_CALL // 2 else CHUNK
                run = chunk.slice(done, size)
                calls.append(KernelCall(STATE_OF_RUN, size, 0))
                records += [StateRows([run.row], [run.start]), StateRun([run.first_token], [run.length])]
                done += run.length
        return tuple(calls), records

    def families(self) -> list[list[KernelCall]]:
        """Gives all that can occur, by family."""
        decodes = [KernelCall(STATE_OF_DECODES, rows, 0) for rows in self.buckets.rows]
        return [decodes, [KernelCall(STATE_OF_RUN, size, 0) for size in self.sizes]]

    def most_records(self) -> int:
        limits = self.buckets.limits
        return self.buckets.rows[-1] + 2 * (limits.max_tokens // CHUNK + limits.max_rows)
