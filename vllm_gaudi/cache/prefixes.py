"""Finds the first blocks that decodes have in common."""

from typing import NamedTuple

import numpy as np


class Prefixes(NamedTuple):
    """The decodes are sorted by their blocks, so the readers of a shared block are neighbours."""

    order: np.ndarray  # the decodes' places in the step, once sorted
    lengths: np.ndarray  # by place in the step: how many of its first blocks are shared
    # For each shared block, by its first reader:
    ids: np.ndarray
    firsts: np.ndarray  # places in `order`
    stops: np.ndarray


def find_prefixes(tables: np.ndarray, whole_blocks: np.ndarray) -> Prefixes | None:
    """`tables` has each decode's blocks, of which only the first `whole_blocks` can be shared."""
    count = len(tables)
    first_ids = tables[whole_blocks > 0, 0]
    if len(np.unique(first_ids)) == len(first_ids):
        return None
    width = int(whole_blocks.max()) + 1
    unlike_any_other = -1 - np.arange(count, dtype=tables.dtype)[:, None]
    tables = np.where(np.arange(width) < whole_blocks[:, None], tables[:, :width], unlike_any_other)
    order = np.array(sorted(range(count), key=lambda place: tables[place].tobytes()))
    tables = tables[order]

    like_last = np.zeros(count + 1, np.int64)  # the blocks that each has in common with the one before it
    like_last[1:count] = (tables[1:] != tables[:-1]).argmax(1)
    like_next = like_last[1:]
    lengths = np.empty(count, np.int64)
    lengths[order] = np.maximum(like_last[:-1], like_next)

    ids, firsts, stops = [], [], []
    for first in (like_next > like_last[:-1]).nonzero()[0]:
        places = np.arange(like_last[first], like_next[first])  # of the blocks that it is the first to share
        in_common = np.minimum.accumulate(like_next[first:])  # with each later one
        ids.append(tables[first, places])
        firsts.append(np.full(len(places), first))
        stops.append(first + 1 + np.searchsorted(-in_common, -places))
    return Prefixes(order, lengths, np.concatenate(ids), np.concatenate(firsts), np.concatenate(stops))
