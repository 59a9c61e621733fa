"""Says where a page's heads are in the mover's strips, and so what a rank must read of another server's ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.features.transfer.mover import Strip


class Spot(NamedTuple):
    """It is the place of one of the pool's tensors."""

    kind: str  # the dtype, and the size of a head
    strip: int
    offset: int  # of its first head; all sizes are in bytes
    head_bytes: int
    scales: list[float]  # one for each head on this rank


class PageLayout(NamedTuple):
    widths: list[int]  # of the strips
    spots: list[Spot]

    def offset(self, spot: Spot, head: int) -> int:
        return spot.offset + head * self.widths[spot.strip] // len(spot.scales)


class Run(NamedTuple):
    """It is bytes that are adjacent on both sides."""

    their_rank: int
    their_strip: int
    our_strip: int
    their_offset: int
    our_offset: int
    length: int


def layout_of(cache: Cache, strips: Sequence[Strip]) -> PageLayout:
    scales = _fp8_scales(cache)
    spots = {}
    for number, strip in enumerate(strips):
        offset = 0
        for member, slots in zip(strip.members, strip.page_slots, strict=True):
            tensor = cache.pool[member]
            _, heads, head_size = tensor.shape
            head_bytes = slots * head_size * tensor.dtype.itemsize
            kind = f"{slots} x {head_size} of {tensor.dtype}"
            spots[member] = Spot(kind, number, offset, head_bytes, scales.get(id(tensor), [1.0] * heads))
            offset += head_bytes
    return PageLayout([strip.width for strip in strips], [spots[member] for member in range(len(spots))])


def _fp8_scales(cache: Cache) -> dict[int, list[float]]:
    scales = {}
    for layer in (layer for group in cache.groups for layer in group.layers):
        if layer.scales:
            scales[id(layer.cache.values)] = layer.scales.values.cpu().flatten().tolist()
            scales[id(layer.cache.keys)] = layer.scales.keys.cpu().flatten().tolist()
    return scales


def runs_to_read(ours: PageLayout, rank: int, ranks: int, theirs: Sequence[PageLayout]) -> list[Run]:
    """Raises a ValueError that says how the caches differ, if they do.

    Lay all ranks' heads in a row. Where ranks outnumber heads, a head is in that row several times running. Either
    way, the same fraction of both servers' rows holds the same head.
    """
    if len(ours.spots) != len(theirs[0].spots):
        raise ValueError(f"its cache has {len(theirs[0].spots)} tensors, and ours {len(ours.spots)}")
    runs = []
    for number, spot in enumerate(ours.spots):
        heads = len(spot.scales)
        their_heads = len(theirs[0].spots[number].scales)
        for head in range(heads):
            in_their_row = (rank * heads + head) * len(theirs) * their_heads // (ranks * heads)
            their_rank, their_head = divmod(in_their_row, their_heads)
            source = theirs[their_rank].spots[number]
            if source.kind != spot.kind:
                raise ValueError(f"its blocks hold {source.kind}, and ours {spot.kind}")
            if source.scales[their_head] != spot.scales[head]:
                raise ValueError("its FP8 cache has other scales, as between Gaudi 2 and Gaudi 3")
            offsets = (theirs[their_rank].offset(source, their_head), ours.offset(spot, head))
            runs.append(Run(their_rank, source.strip, spot.strip, *offsets, spot.head_bytes))
    return _joined(sorted(runs))


def _joined(runs: list[Run]) -> list[Run]:
    joined = runs[:1]
    for run in runs[1:]:
        last = joined[-1]
        follower = last._replace(their_offset=last.their_offset + last.length, our_offset=last.our_offset + last.length)
        if run == follower._replace(length=run.length):
            joined[-1] = last._replace(length=last.length + run.length)
        else:
            joined.append(run)
    return joined
