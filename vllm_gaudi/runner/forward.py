"""Stage 2 resolves the input ids on the device, and runs the model."""

from collections.abc import Sequence

from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.runner.tokens import TokensOnDevice
from vllm_gaudi.step.context import ModelScope, StepContext, running
from vllm_gaudi.step.layout import Layout
from vllm_gaudi.step.part import Part, StepReader, with_own
from vllm_gaudi.step.shapes import DecodeShape
from vllm_gaudi.step.types import Batch, Hidden


class Forward:
    """This stage writes the KV cache. It reads each row's last token on the device, so the host need not know it."""

    def __init__(
        self,
        model: CompiledModel,
        model_scope: ModelScope,
        layout: Layout,
        tokens: TokensOnDevice,
        parts: Sequence[Part],
        compiler: Compiler,
    ) -> None:
        self._model = model
        self._model_scope = model_scope
        self._layout = layout
        self._decode_query_len = layout.buckets.limits.decode_query_len
        self._tokens = tokens
        self._parts_before_model = with_own(Part.before_model, parts)
        self._parts_with_inputs = tuple(with_own(Part.inputs, parts))
        self._input_names = tuple(name for part in parts for name in part.step_inputs)
        self._size_names = tuple(name for part in parts for name in part.step_sizes)
        self._index_range = compiler.index_range
        self._embed = compiler.compile(self._read_and_embed)

    def __call__(self, batch: Batch) -> Hidden:
        for launch in batch.launches:
            with self._model_scope():
                launch.run()
        for part in self._parts_before_model:
            part.before_model(batch)

        shape = batch.shape
        token_range = self._index_range(shape.tokens, "tokens")
        model_positions, positions, slot_mapping, *rest = self._embed(batch.buffer, token_range)
        record_offsets = _take(rest, self._layout.record_offset_count)
        part_inputs = _take(rest, len(self._input_names))
        embeddings, zeros, *layer_inputs = rest
        block_lists = shape.block_lists if isinstance(shape, DecodeShape) else ()
        step = StepContext(
            buffer=batch.buffer,
            token_range=token_range,
            positions=positions,
            slot_mapping=slot_mapping,
            record_offsets=record_offsets,
            block_ranges=tuple(
                self._index_range(size, f"blocks {attention_type}") for attention_type, size in enumerate(block_lists)
            ),
            shape=shape,
            host_attention=batch.host_attention,
            unused_zeros=[] if zeros is None else [zeros],
            real_tokens=batch.unless_warming_up(batch.num_tokens),
            decode_query_len=self._decode_query_len,
            lists_in_place=isinstance(shape, DecodeShape) and shape.in_place,
        )
        step.add_inputs(self._input_names + self._size_names, part_inputs + shape.part_sizes)
        with running(step), self._model_scope():
            states, inner_states = self._model.run(model_positions, embeddings, layer_inputs)
        return Hidden(batch, states, step, inner_states)

    def _read_and_embed(self, buffer: Tensor, token_range: Tensor) -> tuple[Tensor, ...]:
        """This is traced. Its results are in one flat tuple, since only that can be replayed."""
        record_offsets = self._layout.read_record_offsets(buffer)
        tokens = self._tokens.resolve(buffer, token_range + self._layout.tokens_offset)
        inputs: dict[str, Tensor] = {}
        for part in self._parts_with_inputs:
            inputs.update(part.inputs(StepReader(self._layout, buffer, token_range, tokens.positions)))
        return (
            tokens.positions.long(),  # the model gets its own, because some change them in place
            tokens.positions.long(),
            tokens.slot_mapping.long(),
            *record_offsets,
            *[inputs[name] for name in self._input_names],
            *self._model.embed(tokens.ids.long(), inputs),
        )


def _take(results: list[Tensor], count: int) -> tuple[Tensor, ...]:
    taken = tuple(results[:count])
    del results[:count]
    return taken
