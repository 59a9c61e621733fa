"""Chooses how a batch is filtered by min-p, top-k and top-p. All ways keep the same tokens."""

from typing import Literal

import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.ops import sortless
from vllm_gaudi.ops.sampling import candidates
from vllm_gaudi.sampling.options import Column, column
from vllm_gaudi.step.options import Needs, Options

Filter = Literal["sort", "best", "search"]
_CANDIDATES = {"sort": candidates, "best": sortless.candidates_among_best, "search": sortless.candidates_by_search}
# Up to here a sort takes about half a millisecond. A search could save little of that, and loses unless its ops fuse.
MOST_SORTED_ROWS = 32


class Filters:
    def __init__(self, vocabulary: int, device: Device) -> None:
        self._only_sorts = not device.kernels.sortless_filter or vocabulary < sortless.SMALLEST_VOCABULARY

    def for_batch(self, needs: Needs, rows: int) -> Filter:
        """`rows` counts padding too."""
        if self._only_sorts or Needs.LARGE_TOP_K in needs:
            return "sort"
        if Needs.TOP_P_OF_ALL not in needs:
            return "best"
        return "search" if rows > MOST_SORTED_ROWS else "sort"

    def warmup_options(self, rows: int, covered: Options) -> list[Options]:
        """Gives options for each way that so many rows can take, but for the way of those that are `covered`."""
        asking = [Options(1.0, top_k=top_k, top_p=0.9, seed=0) for top_k in (0, 1, sortless.MOST_TOP_K + 1)]
        by_way = {self.for_batch(options.needs, rows): options for options in asking}
        return [options for way, options in by_way.items() if way != self.for_batch(covered.needs, rows)]


def keep_candidates(logits: Tensor, options: Tensor, way: Filter) -> Tensor:
    """It is traced."""
    kept = _CANDIDATES[way](
        logits,
        temperature=column(options, Column.TEMPERATURE),
        min_p=column(options, Column.MIN_P),
        top_k=column(options, Column.TOP_K),
        top_p=column(options, Column.TOP_P),
    )
    return torch.where(kept, logits, -torch.inf)
