"""Runs a mixed step's attention on a card, as one launch for each of its kernel calls."""

from collections.abc import Sequence

from torch import Tensor

from vllm_gaudi.cache.kernels.kernel import Kernel, LayerTensors, Workspace
from vllm_gaudi.cache.spec import AttentionSpec, split_extras
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import Layout
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import MixedShape


class MixedAttention(Opaque):
    def __init__(
        self, attention_type: int, spec: AttentionSpec, kernels: Sequence[Kernel], layout: Layout, compiler: Compiler
    ) -> None:
        super().__init__((spec.heads, spec.result_size))
        self._attention_type = attention_type
        space = Workspace(spec, layout, compiler)
        self._queries = space.queries
        self._results = space.results
        self._kernel_of = {call_type: kernel for kernel in kernels for call_type in kernel.graphs()}
        for kernel in kernels:
            kernel.connect(space, compiler)

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        return super().call(self._queries.index_copy_(0, current_step().token_range, inputs), stored, extras)

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        step = current_step()
        assert isinstance(step.shape, MixedShape)
        weights, place = split_extras(extras)
        layer = LayerTensors(inputs, stored, tuple(weights), step.buffer, place.tokens_offset)
        offset = place.record_offset
        if offset is None:
            offset = step.record_offsets[self._attention_type]
        for call in step.shape.attention_calls[self._attention_type]:
            offset = self._kernel_of[call.type].run(call, layer, offset)
        return self._results[: step.shape.tokens]
