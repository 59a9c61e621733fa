"""On the CPU each text attends by itself, at its exact size."""

from collections.abc import Sequence

from torch import Tensor

from vllm_gaudi.cache.base import CachePlan
from vllm_gaudi.cache.encoder.layer import EncoderAttention, NoCache, texts_of
from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops.two_way_attention import attend_segment_by_segment
from vllm_gaudi.step.buckets import Buckets, round_up
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.layout import Layout
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.shapes import MixedShape, Shape
from vllm_gaudi.step.types import FlatBatch


class CpuTexts(Opaque):
    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__((spec.heads, spec.head_size))
        self._rule = spec.rule

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        keys, values = stored
        lengths = current_step().host_attention
        return attend_segment_by_segment(inputs[None], keys[None], values[None], lengths, self._rule)[0]


class CpuEncoder(NoCache):
    def __init__(self, layers: Sequence[EncoderAttention], buckets: Buckets, device: Device) -> None:
        super().__init__(layers, buckets, device)
        self.layout = Layout(buckets, [])
        self._connect([CpuTexts(spec) for spec in self._specs])

    def plan(self, batch: FlatBatch) -> CachePlan:
        tokens = round_up(self.buckets.tokens, batch.num_tokens)
        shape = MixedShape(tokens, self.buckets.for_samples(batch.num_samples))
        return CachePlan(shape, [], [text.length for text in texts_of(batch)])

    def shapes(self) -> list[list[Shape]]:
        return [[MixedShape(tokens) for tokens in self.buckets.tokens]]
