"""Stage 2: resolve the input ids on the device and run the model."""

from typing import Any

from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.regions import CompiledModel
from vllm_gaudi.speculation.progress import Progress
from vllm_gaudi.step.context import ModelScope, StepContext, running
from vllm_gaudi.step.layout import TOKEN_EXTRAS, Layout, offset_after
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.shapes import DecodeShape
from vllm_gaudi.step.types import Batch, Hidden


class Forward:
    """Writes the KV cache. It reads each row's last token on the device, so the host need not have seen it."""

    def __init__(
        self,
        model: CompiledModel,
        model_scope: ModelScope,
        layout: Layout,
        progress: LastTokens | Progress,
        compiler: Compiler,
        with_adapters: bool,
    ) -> None:
        self._model = model
        self._model_scope = model_scope
        self._layout = layout
        self._width = layout.buckets.limits.width
        self._progress = progress
        self._with_adapters = with_adapters
        self._index_range = compiler.index_range
        self._embed = compiler.compile(self._read_and_embed)

    def __call__(self, batch: Batch) -> Hidden:
        shape = batch.shape
        token_range = self._index_range(shape.tokens, "tokens")
        model_positions, positions, slot_mapping, adapter_slots, *rest = self._embed(batch.buffer, token_range)
        record_offsets = rest[: self._layout.record_offset_count]
        embeddings, zeros, *layer_inputs = rest[self._layout.record_offset_count :]
        block_lists = shape.block_lists if isinstance(shape, DecodeShape) else ()
        step = StepContext(
            buffer=batch.buffer,
            token_range=token_range,
            positions=positions,
            slot_mapping=slot_mapping,
            record_offsets=tuple(record_offsets),
            block_ranges=tuple(self._index_range(size, f"blocks {kind}") for kind, size in enumerate(block_lists)),
            shape=shape,
            host_attention=batch.host_attention,
            unused_zeros=[zeros],
            width=self._width,
            adapter_slots=adapter_slots,
        )
        with running(step), self._model_scope():
            states, inner_states = self._model.run(model_positions, embeddings, layer_inputs)
        return Hidden(batch, states, step, inner_states)

    def _read_and_embed(self, buffer: Tensor, token_range: Tensor) -> tuple[Any, ...]:
        records = token_range + self._layout.tokens_offset
        record_offsets = self._layout.read_record_offsets(buffer)
        adapter_slots = None
        if self._with_adapters:
            adapter_slots = TOKEN_EXTRAS.read(buffer, token_range + offset_after(records)).adapter_slots[:, None].long()
        tokens = self._progress.resolve(buffer, records)
        return (
            tokens.positions.long(),  # the model gets its own, because some change them in place
            tokens.positions.long(),
            tokens.slot_mapping.long(),
            adapter_slots,
            *record_offsets,
            *self._model.embed(tokens.ids.long()),
        )
