"""Decode attention on the CPU, where shapes are free and small ops are not: two gathers and one kernel a layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.ops import AttentionRule, BlockList, KVCache, paged_attention


class CpuDecode:
    """Lays a step's keys out as one rectangle, once for all layers. Very unequal rows keep the flat list."""

    def __init__(
        self,
        queries: Tensor,
        results: Tensor,
        positions: Tensor,
        blocks: BlockList,
        cache: KVCache,
        rule: AttentionRule,
    ) -> None:
        """`queries` and `results` are buffers that all layers use in turn."""
        self.queries, self.results = queries, results
        self.positions, self.blocks, self.rule = positions, blocks, rule
        seen = rule.visible(positions[blocks.owners, None], cache.key_positions(blocks))
        entries, offsets = seen.nonzero(as_tuple=True)  # row by row, since the list is
        lengths = blocks.owners[entries].bincount(minlength=1)  # padding rows come last, and are left out
        rows, longest = len(lengths), int(lengths.max())
        self.slots: Tensor | None = None
        if 0 < rows * longest <= 2 * seen.numel() and not rule.soft_cap:
            used = torch.arange(longest) < lengths[:, None]
            self.slots = torch.zeros(used.numel(), dtype=torch.int64)
            self.slots[used.flatten()] = blocks.ids[entries] * cache.block_size + offsets
            self.mask = torch.where(used, 0.0, -torch.inf).to(cache.keys.dtype)[:, None, None]
            _, kv_heads, head_size = cache.keys.shape
            self.gathered = [cache.keys.new_empty(len(self.slots), kv_heads, head_size) for _ in range(2)]
            # A group's heads act as the queries of its key head.
            grouped, self.output = (x[:rows].view(rows, kv_heads, -1, head_size) for x in (queries, results))
            keys, values = (x.unflatten(0, (rows, -1)).transpose(1, 2) for x in self.gathered)
            self.operands = (grouped, keys, values)

    def __call__(self, cache: KVCache) -> Tensor:
        if self.slots is None:
            return paged_attention(self.queries, self.positions, cache, self.blocks, self.rule)
        torch.index_select(cache.keys, 0, self.slots, out=self.gathered[0])
        torch.index_select(cache.values, 0, self.slots, out=self.gathered[1])
        self.output.copy_(F.scaled_dot_product_attention(*self.operands, self.mask, scale=self.rule.scale))
        return self.results
