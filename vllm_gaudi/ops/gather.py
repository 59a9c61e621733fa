"""Gathers that stay within the size that a card is known to survive."""

from math import prod

import torch
from torch import Tensor

LARGEST_GATHER = 1 << 29  # bytes; one of 9.7 GB has hung cards


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Computes `table.index_select(0, rows)`, in as many calls as that takes."""
    at_once = max(1, LARGEST_GATHER // (prod(table.shape[1:]) * table.dtype.itemsize))
    if rows.shape[0] <= at_once:
        return table.index_select(0, rows)
    return torch.cat([table.index_select(0, some) for some in rows.split(at_once)])
