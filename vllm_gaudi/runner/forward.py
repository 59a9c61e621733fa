"""Stage 2: resolve the input ids on the device, encode any new images, and run the model."""

from typing import Any

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.images.pool import ImagePool
from vllm_gaudi.model.regions import CompiledModel, Given
from vllm_gaudi.runner.link import Link
from vllm_gaudi.speculation.progress import Progress
from vllm_gaudi.step.context import ModelScope, StepContext, running
from vllm_gaudi.step.layout import AXIS_SHIFTS, IMAGE_SLOTS, TOKEN_EXTRAS, TOKEN_TYPES, Layout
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
        images: ImagePool | None = None,
        link: Link | None = None,
    ) -> None:
        self._model = model
        self._model_scope = model_scope
        self._layout = layout
        self._width = layout.buckets.limits.width
        self._progress = progress
        self._with_adapters = with_adapters
        self._images = images
        self._link = link
        self._with_token_types = layout.buckets.limits.token_types
        self._with_axes = layout.buckets.limits.axis_shifts
        self._index_range = compiler.index_range
        self._embed = compiler.compile(self._read_and_embed)

    def __call__(self, batch: Batch) -> Hidden:
        if self._images:
            with self._model_scope():
                for encoding in batch.encodings:
                    self._images.encode(*encoding)
        if self._link:
            self._link.await_tokens(batch)
        shape = batch.shape
        token_range = self._index_range(shape.tokens, "tokens")
        inputs = self._embed(batch.buffer, token_range)
        model_positions, positions, slot_mapping, adapter_slots, axis_positions, *rest = inputs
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
            unused_zeros=[] if zeros is None else [zeros],
            width=self._width,
            adapter_slots=adapter_slots,
            axis_positions=axis_positions,
        )
        if self._link:
            self._link.receive_states(batch, (embeddings, *layer_inputs))
        with running(step), self._model_scope():
            states, inner_states = self._model.run(model_positions, embeddings, layer_inputs)
        if self._link:
            self._link.send_states(batch, (states, *inner_states))
        return Hidden(batch, states, step, inner_states)

    def _read_and_embed(self, buffer: Tensor, token_range: Tensor) -> tuple[Any, ...]:
        records = token_range + self._layout.tokens_offset
        record_offsets = self._layout.read_record_offsets(buffer)
        adapter_slots = None
        if self._with_adapters:
            adapter_slots = self._layout.read_by_token(TOKEN_EXTRAS, buffer, token_range).adapter_slots[:, None].long()
        tokens = self._progress.resolve(buffer, records)
        axis_positions = None
        if self._with_axes:
            shifts = self._layout.read_by_token(AXIS_SHIFTS, buffer, token_range)
            axis_positions = tokens.positions[:, None] + torch.stack(tuple(shifts), dim=1)
        return (
            tokens.positions.long(),  # the model gets its own, because some change them in place
            tokens.positions.long(),
            tokens.slot_mapping.long(),
            adapter_slots,
            axis_positions,
            *record_offsets,
            *self._model.embed(tokens.ids.long(), self._read_given(buffer, token_range)),
        )

    def _read_given(self, buffer: Tensor, token_range: Tensor) -> Given:
        if self._with_token_types:
            return Given(token_types=self._layout.read_by_token(TOKEN_TYPES, buffer, token_range).types)
        if self._images is not None:
            slots = self._layout.read_by_token(IMAGE_SLOTS, buffer, token_range).slots
            return Given(self._images.read(slots), slots > 0)
        return Given()
