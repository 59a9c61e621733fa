"""Defines the static sizes that steps are padded to.

Each axis is a ladder of sizes. A graph that attends depends on its queries and its blocks at once; elsewhere the counts
add instead of multiplying.
"""

from bisect import bisect_left
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from vllm_gaudi.log import logger

SMALLEST = 2  # Dynamo traces a size of 1 separately

Ladder = tuple[int, ...]


def cdiv(count: int, unit: int) -> int:
    return -(-count // unit)


def round_up(ladder: Ladder, size: int) -> int:
    return ladder[bisect_left(ladder, size)]


def up_to(ladder: Ladder, size: int) -> Ladder:
    """Gives the buckets that sizes of at most `size` can round up to."""
    return ladder[: bisect_left(ladder, size) + 1]


def with_least_sizes(ladder: Ladder) -> Iterator[tuple[int, int]]:
    """Gives each bucket, after the least size that rounds up to it."""
    return zip((1, *(size + 1 for size in ladder)), ladder, strict=False)


def make_ladder(
    first: int, top: int, fine_from: int = 0, steps_per_doubling: int = 1, smallest_step: int = 1
) -> Ladder:
    """Doubles from `first`, in even steps once it has reached `fine_from`, and ends at `top`."""
    sizes = []
    size = max(first, SMALLEST)
    top = max(top, SMALLEST)
    while size < top:
        sizes.append(size)
        power = 1 << (size.bit_length() - 1)
        size += power if size < fine_from else max(smallest_step, power // steps_per_doubling)
    return (*sizes, top)


@dataclass(frozen=True)
class Limits:
    max_tokens: int  # in one step
    max_rows: int  # requests in one step
    max_length: int  # tokens in one request
    block_size: int
    gather_blocks: int  # cache blocks that one decode launch has room to gather
    fewest_rows: int = SMALLEST  # the first default buckets
    fewest_tokens: int = 32
    shares_blocks: bool = True  # whether requests can have blocks in common
    drafts: int = 0  # that a step verifies for each decoding request
    drafts_by_model: bool = False  # then a step ends with passes of that model, of one token a row
    heads: int = 1  # the most that a layer has on this rank

    @property
    def key_divisor(self) -> int:
        """With very many heads, a call of attention takes so many times fewer keys, or its scores would take GiBs."""
        return self.heads // 16 if self.heads > 64 else 1

    @property
    def decode_query_len(self) -> int:
        """Gives the tokens of a decoding request in a step."""
        return 1 + self.drafts

    @property
    def span(self) -> int:
        """Gives the positions that a decode can touch: drafts in flight may be rejected, and a drafter runs ahead."""
        return 1 + 3 * self.drafts

    @property
    def blocks_per_request(self) -> int:
        return cdiv(self.max_length, self.block_size)

    @property
    def longest_block_list(self) -> int:
        """Gives the most blocks that one decode launch lists. Shared prefixes can make it longer than the cache."""
        return max(self.blocks_per_request, min(self.gather_blocks, self.max_rows * self.blocks_per_request))

    @property
    def longest_chunk(self) -> int:
        return min(self.max_tokens, self.max_length)


@dataclass(frozen=True)
class Ladders:
    """Holds sizes chosen by the operator."""

    tokens: Collection[int] = ()
    rows: Collection[int] = ()
    blocks: Collection[int] = ()
    context: Collection[int] = ()


class Buckets:
    def __init__(self, limits: Limits, chosen: Ladders | None = None) -> None:
        self.limits = limits
        chosen = chosen or Ladders()
        few_blocks = cdiv(256, limits.block_size)
        many_blocks = cdiv(8192, limits.block_size)

        # Padded tokens cost as much as real ones, so that ladder is the finest.
        tokens = make_ladder(limits.fewest_tokens, limits.max_tokens, steps_per_doubling=4, smallest_step=32)
        rows = make_ladder(limits.fewest_rows, limits.max_rows, fine_from=32, steps_per_doubling=2)
        fewest_listed = max(few_blocks, limits.fewest_rows)
        blocks = make_ladder(fewest_listed, limits.longest_block_list, fine_from=many_blocks, steps_per_doubling=2)
        context = make_ladder(few_blocks, limits.blocks_per_request, steps_per_doubling=2)
        self.tokens = _complete("step tokens", chosen.tokens, tokens)
        self.rows = _complete("decode rows", chosen.rows, rows)
        self.blocks = _complete("decode blocks", chosen.blocks, blocks)
        self.context = _complete("context blocks", chosen.context, context)

        self.most_tokens = max(self.tokens[-1], self.rows[-1] * limits.decode_query_len)  # in a step of either kind
        # Padding reads and writes these, just past the real ones.
        self.spare_row = limits.max_rows
        self.spare_token = self.tokens[-1]

    def __str__(self) -> str:
        axes = {
            "step tokens": self.tokens,
            "decode rows": self.rows,
            "decode blocks": self.blocks,
            "context blocks": self.context,
        }
        return "; ".join(f"{name} {list(sizes)}" for name, sizes in axes.items())

    def shorten(self, max_length: int) -> None:
        """Drops the block buckets that requests of at most `max_length` tokens cannot reach."""
        self.limits = replace(self.limits, max_length=max_length)
        self.context = up_to(self.context, self.limits.blocks_per_request)
        self.blocks = up_to(self.blocks, self.limits.longest_block_list)

    def for_samples(self, count: int) -> int:
        return round_up(self.rows, count) if count else 0


def _complete(name: str, chosen: Collection[int], default: Ladder) -> Ladder:
    """Gives the chosen sizes within what a legal step can reach, continued by default sizes if they stop short."""
    if not chosen:
        return default
    sizes = sorted({min(max(size, SMALLEST), default[-1]) for size in chosen})
    added = [size for size in default if size > sizes[-1]]
    if added:
        logger.info("The buckets for %s end at %d; adding %s to cover every legal step.", name, sizes[-1], added)
    return (*sizes, *added)
