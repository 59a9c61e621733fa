"""The static sizes that steps are padded to.

Each axis is a ladder of sizes. Only a decode step's layer graph and a prefill tile depend on two axes at once;
everywhere else the counts add instead of multiplying.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from vllm_gaudi.log import logger

SMALLEST = 2  # Dynamo traces a size of 1 separately
TILE_AREA = 1 << 23  # query-key pairs in one prefill tile, which bounds its mask and scores

Ladder = tuple[int, ...]


def cdiv(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(ladder: Ladder, size: int) -> int:
    return ladder[bisect_left(ladder, size)]


@dataclass(frozen=True)
class Limits:
    max_tokens: int  # in one step
    max_rows: int  # requests in one step
    max_length: int  # tokens in one request
    block_size: int
    gather_blocks: int  # cache blocks that one decode launch has room to gather

    @property
    def blocks_per_request(self) -> int:
        return cdiv(self.max_length, self.block_size)

    @property
    def max_listed_blocks(self) -> int:
        """The longest block list of one decode launch. Shared prefixes can make it longer than the cache."""
        return max(self.blocks_per_request, min(self.gather_blocks, self.max_rows * self.blocks_per_request))


@dataclass(frozen=True)
class Ladders:
    """Sizes chosen by the operator."""

    tokens: Collection[int] = ()
    rows: Collection[int] = ()
    blocks: Collection[int] = ()
    context: Collection[int] = ()


class Buckets:
    def __init__(self, limits: Limits, chosen: Ladders | None = None) -> None:
        self.limits = limits
        chosen = chosen or Ladders()
        few, many = cdiv(256, limits.block_size), cdiv(8192, limits.block_size)
        # Padded tokens cost as much as real ones, so that ladder is the finest.
        self.tokens = _complete("step tokens", chosen.tokens, _ladder(32, 128, 4, limits.max_tokens))
        self.rows = _complete("decode rows", chosen.rows, _ladder(SMALLEST, 32, 2, limits.max_rows))
        self.blocks = _complete("decode blocks", chosen.blocks, _ladder(few, many, 2, limits.max_listed_blocks))
        self.context = _complete("context blocks", chosen.context, _ladder(few, few, 2, limits.blocks_per_request))
        # A tile computes its whole rectangle, so about four to a full step skip most of the causal mask's upper half.
        longest = min(limits.max_tokens, limits.max_length, max(256, limits.max_tokens // 4))
        self.queries = _ladder(64, longest, 1, longest)

    def __str__(self) -> str:
        axes = {"step tokens": self.tokens, "decode rows": self.rows, "decode blocks": self.blocks}
        return "; ".join(f"{name} {list(sizes)}" for name, sizes in {**axes, "context blocks": self.context}.items())

    def shorten(self, max_length: int) -> None:
        """Drop the block buckets that requests of at most `max_length` tokens cannot reach."""
        self.limits = limits = replace(self.limits, max_length=max_length)
        self.context = self.context[: bisect_left(self.context, limits.blocks_per_request) + 1]
        self.blocks = self.blocks[: bisect_left(self.blocks, limits.max_listed_blocks) + 1]

    def fits_tile(self, queries: int, blocks: int, area: int = TILE_AREA) -> bool:
        if queries > self.queries[-1] or blocks > self.context[-1]:
            return False
        return round_up(self.queries, queries) * round_up(self.context, blocks) * self.limits.block_size <= area

    def tile_shapes(self) -> list[tuple[int, int]]:
        """Every (queries, context blocks) that a prefill tile can have."""
        return [
            (queries, blocks)
            for fewest, queries in _spans(self.queries)
            for blocks in self.context
            if fewest <= blocks * self.limits.block_size and (fewest == 1 or self.fits_tile(queries, blocks))
        ]

    def decode_shapes(self) -> list[tuple[int, int]]:
        """Every (rows, listed blocks) that a decode step can have."""
        return [
            (rows, blocks)
            for fewest_rows, rows in _spans(self.rows)
            for fewest_blocks, blocks in _spans(self.blocks)
            if fewest_rows <= blocks and fewest_blocks <= rows * self.limits.blocks_per_request
        ]


def _spans(ladder: Ladder) -> Iterator[tuple[int, int]]:
    """Each bucket with the least size that rounds up to it."""
    return zip((1, *(size + 1 for size in ladder)), ladder, strict=False)


def _ladder(first: int, fine_from: int, per_doubling: int, top: int) -> Ladder:
    """Doubles from `first`; from `fine_from` on, takes `per_doubling` even steps to each doubling; ends at `top`."""
    sizes, size, top = [], max(first, SMALLEST), max(top, SMALLEST)
    while size < top:
        sizes.append(size)
        power = 1 << (size.bit_length() - 1)
        size += power if size < fine_from else max(1, power // per_doubling)
    return (*sizes, top)


def _complete(name: str, chosen: Collection[int], default: Ladder) -> Ladder:
    """The chosen sizes within what a legal step can reach, continued by default sizes if they stop short."""
    if not chosen:
        return default
    sizes = sorted({min(max(size, SMALLEST), default[-1]) for size in chosen})
    added = [size for size in default if size > sizes[-1]]
    if added:
        logger.info("The buckets for %s end at %d; adding %s to cover every legal step.", name, sizes[-1], added)
    return (*sizes, *added)
