"""Stage 2: resolve the input ids on the device and run the model."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.layer_inputs import ByLayer
from vllm_gaudi.model.regions import CompiledModel
from vllm_gaudi.step.context import StepContext, running
from vllm_gaudi.step.layout import TOKENS, Layout
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.shapes import DecodeShape
from vllm_gaudi.step.types import Batch, Hidden

ModelScope = Callable[[], AbstractContextManager[Any]]


class Forward:
    """Writes the KV cache. It reads each row's last token on the device, so the host need not have seen it."""

    def __init__(
        self, model: CompiledModel, model_scope: ModelScope, layout: Layout, last_tokens: LastTokens, compiler: Compiler
    ) -> None:
        self._model = model.module
        self._layer_inputs = model.layer_inputs
        self._final_states = model.final_states
        self._model_scope = model_scope
        self._layout = layout
        self._last_tokens = last_tokens
        self._index_range = compiler.index_range
        self._embed = compiler.compile(self._read_and_embed)

    def __call__(self, batch: Batch) -> Hidden:
        shape = batch.shape
        token_range = self._index_range(shape.tokens, "tokens")
        embeddings, zeros, model_positions, positions, slot_mapping, *rest = self._embed(batch.buffer, token_range)
        record_offsets = rest[: self._layout.record_offset_count]
        layer_inputs = rest[self._layout.record_offset_count :]
        others = {"per_layer_inputs": ByLayer(layer_inputs)} if layer_inputs else {}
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
        )
        with running(step), self._model_scope():
            hidden = self._model(
                input_ids=None, positions=model_positions, intermediate_tensors=None, inputs_embeds=embeddings, **others
            )
            return Hidden(batch, self._final_states(hidden))

    def _read_and_embed(self, buffer: Tensor, token_range: Tensor) -> tuple[Tensor, ...]:
        tokens = TOKENS.read(buffer, token_range + self._layout.tokens_offset)
        ids = self._last_tokens.resolve(tokens.ids)
        embeddings = self._model.embed_input_ids(ids)
        return (
            embeddings,
            torch.zeros_like(embeddings),
            tokens.positions.long(),  # the model gets its own, because some change them in place
            tokens.positions.long(),
            tokens.slot_mapping.long(),
            *self._layout.read_record_offsets(buffer),
            *(self._layer_inputs(ids, embeddings) if self._layer_inputs else ()),
        )
