"""Says how decodes read a long list of blocks, where gathering it would cost more than a few further launches.

Such a list is put in the order of the pool, so that entry i is block i, and the pool's first blocks are read where they
are. Their number is the list's *span*. Blocks within it that no decode reads are padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vllm_gaudi.cache.spec import AttentionSpec
from vllm_gaudi.ops.cache import PADDING_BLOCK, BlockList
from vllm_gaudi.step.buckets import Buckets, Ladder, cdiv, make_ladder, round_up

LAUNCH_BYTES = 128 << 20  # a card reads so many while the host makes a launch
FEWEST_TOKENS = 8192  # in a long list
GATHER_READS = 3  # a gathered block is read, written, and read again
_SPANS_PER_DOUBLING = 8


@dataclass
class LongLists:
    """Its sizes depend on the pool's, so no list is long until `fit` is called."""

    buckets: Buckets
    launch_blocks: int  # whose reading takes the layers as long as one more launch for each
    most_spanned: int  # blocks whose reading in place takes no more memory than the longest gather
    reads_in_place: bool
    longest_short: int = 1 << 30
    spans: Ladder = ()

    @classmethod
    def of(
        cls, layers: Sequence[AttentionSpec], opaque_layers: int, buckets: Buckets, in_place: bool, widens: bool
    ) -> "LongLists":
        """`layers` are those with such lists. A step behind the opaque op takes all `opaque_layers` there.

        If any layer `widens` what it reads, that is a copy as large as a gathered one.
        """
        limits = buckets.limits
        block_bytes = sum(spec.block_bytes(limits.block_size) for spec in layers)
        working_bytes = sum(spec.working_block_bytes(limits.block_size, limits.decode_query_len) for spec in layers)
        gathered = buckets.blocks[-1]
        most_spanned = gathered if widens else gathered + gathered * block_bytes // working_bytes
        most_spanned = min(most_spanned, 1 + limits.max_rows * limits.blocks_per_request)
        return cls(buckets, cdiv(LAUNCH_BYTES * opaque_layers, block_bytes), most_spanned, in_place)

    @property
    def can_occur(self) -> bool:
        """Says whether any list can be long, in some pool."""
        return self._most_listed > self._fewest_blocks

    @property
    def do_occur(self) -> bool:
        return self._most_listed > self.longest_short

    @property
    def _most_listed(self) -> int:
        return self.buckets.limits.max_rows * self.buckets.limits.blocks_per_request

    @property
    def _fewest_blocks(self) -> int:
        return cdiv(FEWEST_TOKENS, self.buckets.limits.block_size)

    def fit(self, pool_blocks: int) -> None:
        """A list is also long if it is half of the pool."""
        ladder = self.buckets.blocks
        wanted = max(self._fewest_blocks, min(self.launch_blocks, pool_blocks // 2))
        self.longest_short = max((size for size in ladder if size <= wanted), default=ladder[0])
        top = min(pool_blocks, self.most_spanned, 1 + self._most_listed)
        self.spans = ()
        if self.reads_in_place and self.do_occur and top > self.longest_short:
            least_step = cdiv(self.launch_blocks, _SPANS_PER_DOUBLING)
            self.spans = make_ladder(self.longest_short, top, 0, _SPANS_PER_DOUBLING, least_step)[1:]

    def span_of(self, ids: np.ndarray) -> int | None:
        """Gives None unless the list is long, and is better read in place. A block can have only one owner there."""
        if len(ids) <= self.longest_short or not self.spans or ids.max() >= self.spans[-1]:
            return None
        span = round_up(self.spans, ids.max() + 1)
        return span if span < GATHER_READS * len(ids) and np.bincount(ids).max() == 1 else None

    @property
    def fewest_for_the_layer(self) -> int:
        """Gives the shortest list that is read in place by the layer's own graph, which has only the greatest span.

        Its padding then costs no more than the two launches that a call of its own would add.
        """
        return max(self.longest_short + 1, self.spans[-1] - 2 * self.launch_blocks)


def in_pool_order(blocks: BlockList) -> BlockList:
    """Takes and gives arrays."""
    count = int(blocks.ids.max()) + 1
    _, padding_owner, padding_start = PADDING_BLOCK
    owners = np.full(count, padding_owner)
    starts = np.full(count, padding_start)
    owners[blocks.ids] = blocks.owners
    starts[blocks.ids] = blocks.starts
    return BlockList(np.arange(count), owners, starts)  # type: ignore[arg-type]
