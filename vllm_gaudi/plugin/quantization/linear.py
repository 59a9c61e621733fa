"""Loads and runs a linear layer of a quantized checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, QKVParallelLinear, UnquantizedLinearMethod

from vllm_gaudi.ops.packed import Packed
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.quantization.load_targets import add_load_target, remove_load_targets, tensor_names
from vllm_gaudi.weights.formats import PLAIN, Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing
from vllm_gaudi.weights.share import Share, Span, in_whole_blocks

ShardId = str | int | tuple[int, ...] | None


class QuantizedLinear(LinearMethodBase):
    matrix: Packed

    def __init__(self, layout: Format, packing: Packing, dummy: bool) -> None:
        self.layout = layout
        self.packing = packing
        self.dummy = dummy

    def create_weights(  # type: ignore[override]
        self,
        layer: LinearBase,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        *others: object,
        **named_others: object,
    ) -> None:
        ranks = (get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size())
        columns = Span.of_rank(input_size_per_partition, input_size, *ranks)
        projections = []
        for index, (rows, all_rows) in enumerate(zip(output_partition_sizes, whole_sizes(layer), strict=True)):
            name = layer.prefix if len(output_partition_sizes) == 1 else f"{layer.prefix} (part {index + 1})"
            projections.append(Projection(name, Share(Span.of_rank(rows, all_rows, *ranks), columns)))
        shares = [projection.share for projection in projections]
        self.layout = in_whole_blocks(layer.prefix, self.layout, shares, "Lower --tensor-parallel-size.")
        self.incoming = IncomingMatrix(self.layout, projections, self.packing)

        # Some models reorder a tensor's outputs as they load it, along the axis that this attribute names.
        axes = {stored.name: int(stored.transposed) for stored in (PLAIN, *self.layout.needed) if stored.rows}
        for name in tensor_names(self.layout):
            add_load_target(layer, name, partial(self._receive, name), output_dim=axes.get(name))

    def load_unpacked(self) -> None:
        """Has the layer keep a plain weight, where only that is wanted."""
        self.incoming.packing = replace(self.packing, stays_packed=False)

    def _receive(
        self, name: str, param: nn.Parameter | None, loaded_weight: Tensor, loaded_shard_id: ShardId = None
    ) -> None:
        projections = self.incoming.projections
        indexes = _stacked_in(loaded_shard_id, len(projections))
        all_rows = sum(projections[index].share.rows.whole for index in indexes)
        first_row = 0
        for index in indexes:
            rows, columns = projections[index].share
            share = Share(Span(first_row + rows.start, rows.length, all_rows), columns)
            self.incoming.add(index, name, loaded_weight, share)
            first_row += rows.whole

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if self.dummy:
            self.incoming.make_up()
        matrix = self.incoming.take()
        remove_load_targets(layer, tensor_names(self.layout))
        if isinstance(matrix, Tensor):
            layer.weight = nn.Parameter(matrix, requires_grad=False)
            of_type(layer, LinearBase).quant_method = UnquantizedLinearMethod()
        else:
            self.matrix = matrix

    def apply(self, layer: nn.Module, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.matrix.linear(x, bias)


def whole_sizes(layer: LinearBase) -> list[int]:
    """Gives the rows of each projection in the checkpoint."""
    if isinstance(layer, QKVParallelLinear):  # whose sizes count a key head once for each rank that keeps it
        queries, *others = layer.output_sizes
        return [queries, *(size // layer.num_kv_head_replicas for size in others)]
    return getattr(layer, "output_sizes", [layer.output_size])


def _stacked_in(shard_id: ShardId, count: int) -> Sequence[int]:
    """Gives the projections that one of the checkpoint's tensors holds."""
    if shard_id is None:
        return range(count)
    if isinstance(shard_id, str):
        return ["qkv".index(shard_id)]
    return shard_id if isinstance(shard_id, tuple) else [shard_id]
