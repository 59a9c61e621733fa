"""Stage 1: a scheduler's plan becomes one flat token batch, padded to a bucket, in one upload."""

from itertools import chain, repeat

import numpy as np

from vllm_gaudi.cache.tiling import Run, decode_groups, prefill_tiles
from vllm_gaudi.device.base import Device
from vllm_gaudi.ops.cache import PADDING_BLOCK
from vllm_gaudi.runner.rows import RequestTable
from vllm_gaudi.step.buckets import Buckets, cdiv, round_up
from vllm_gaudi.step.layout import Shape
from vllm_gaudi.step.types import Batch, PromptSpan, StepPlan


class Prepare:
    """The only writer of the request table. The board's layout is described in `vllm_gaudi.step.layout`."""

    def __init__(self, buckets: Buckets, device: Device) -> None:
        self.buckets, self.device = buckets, device
        self.table = RequestTable(buckets.limits)
        self.block_size = buckets.limits.block_size
        self.capacity = _board_capacity(buckets)
        self._no_sample = (0, buckets.limits.max_rows, 0)  # the spare row
        self._no_query = (buckets.tokens[-1], -1, 0)  # the spare token

    def __call__(self, plan: StepPlan, shape: Shape | None = None) -> Batch | None:
        """None if nothing runs. Warm-up passes `shape` to have a small step padded to it."""
        table, admitted = self.table, self.table.apply(plan)
        if not plan.ids:
            return None
        steps = np.array(([table.rows[name] for name in plan.ids], plan.starts, plan.counts))
        singles, tokens = plan.counts.count(1), sum(plan.counts)
        if singles < len(plan.ids):
            steps = steps[:, np.argsort(steps[2] > 1, kind="stable")]  # single tokens first
        rows, starts, counts = steps
        ends, lasts = counts.cumsum(), starts + counts - 1
        known = table.known[rows]
        samples = lasts >= known - 1
        sampling_rows = rows[samples]

        # Chunks, and any single token that is not the last one sampled, take their ids from the host.
        runs = [
            Run(int(rows[i]), int(ends[i] - counts[i]), int(starts[i]), int(counts[i]))
            for i in (starts < known).nonzero()[0]
        ]
        buckets, listed = self.buckets, lasts[:singles] // self.block_size + 1
        sampled, blocks = len(sampling_rows) and round_up(buckets.rows, len(sampling_rows)), sum(listed.tolist())
        if singles == len(rows) and blocks <= buckets.blocks[-1] and (not shape or shape.blocks):
            shape = shape or Shape(round_up(buckets.rows, tokens), sampled, round_up(buckets.blocks, blocks))
            attention = [self._blocks(shape.blocks, rows, listed)]
        else:
            groups = decode_groups(listed, buckets.blocks[-1])
            tiles = prefill_tiles((run for run in runs if run.length > 1), buckets)
            shape = shape or self._mixed_shape(tokens, sampled, listed, groups, tiles)
            attention = []
            # A shape from warm-up may have more groups and tiles than the step fills.
            for size, group in zip(shape.groups, chain(groups, repeat(slice(0, 0))), strict=False):
                attention += self._group(size, group.start, rows[group], lasts[group])
            for (queries, size), tile in zip(shape.tiles, chain(tiles, repeat([])), strict=False):
                attention += self._tile(queries, size, tile)

        sections = (
            _records(buckets.rows[-1], self._no_sample, ends[samples] - 1, sampling_rows, lasts[samples]),
            self._tokens(shape.tokens, rows[:singles], starts[:singles], runs),
            *attention,
        )
        return Batch(
            shape=shape,
            board=self.device.upload_padded(np.concatenate(sections), self.capacity),
            real_tokens=tokens,
            sampling=[table.requests[row] for row in sampling_rows.tolist()],
            sampling_rows=sampling_rows,
            waiting=[table.requests[row].id for row in rows[~samples].tolist()] if runs else [],
            needs=int(np.bitwise_or.reduce(table.needs[sampling_rows])),
            admitted=admitted,
            prompt_spans=[
                PromptSpan(run.row, run.first, request.tokens[run.start + 1 : run.start + 1 + run.length])
                for run in runs
                if (request := table.requests[run.row]).wants_prompt_logprobs
            ],
        )

    def _mixed_shape(
        self, tokens: int, samples: int, listed: np.ndarray, groups: list[slice], tiles: list[list[Run]]
    ) -> Shape:
        buckets = self.buckets
        return Shape(
            round_up(buckets.tokens, tokens),
            samples,
            groups=tuple(round_up(buckets.blocks, int(listed[group].sum())) for group in groups),
            tiles=tuple(
                (
                    round_up(buckets.queries, sum(run.length for run in tile)),
                    round_up(buckets.context, sum(run.blocks(self.block_size) for run in tile)),
                )
                for tile in tiles
            ),
        )

    def _tokens(self, size: int, rows: np.ndarray, positions: np.ndarray, runs: list[Run]) -> np.ndarray:
        """Padding is token 0 at position 0, written to block 0, which no request owns."""
        records = _records(size, (0, 0, 0), ~rows, positions, self._slots(rows, positions))
        for row, index, start, count in runs:
            span, positions = records[index : index + count], np.arange(start, start + count)
            ids = self.table.requests[row].tokens[start : start + count]
            span[: len(ids), 0], span[len(ids) :, 0] = ids, ~row
            span[:, 1], span[:, 2] = positions, self._slots(row, positions)
        return records

    def _slots(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        blocks, offsets = np.divmod(positions, self.block_size)
        return self.table.blocks[rows, blocks] * self.block_size + offsets

    def _blocks(self, size: int, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        owners, places = _spread(counts)
        return _records(size, PADDING_BLOCK, self.table.blocks[rows[owners], places], owners, places * self.block_size)

    def _group(self, blocks: int, first: int, rows: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
        owners = np.arange(len(rows))
        return [
            _records(self.buckets.rows[-1], self._no_query, first + owners, owners, positions),
            self._blocks(blocks, rows, positions // self.block_size + 1),
        ]

    def _tile(self, queries: int, blocks: int, runs: list[Run]) -> list[np.ndarray]:
        rows, indexes, starts, counts = np.array(runs, np.int64).reshape(-1, 4).T
        owners, places = _spread(counts)
        return [
            _records(queries, self._no_query, indexes[owners] + places, owners, starts[owners] + places),
            self._blocks(blocks, rows, (starts + counts - 1) // self.block_size + 1),
        ]


def _records(size: int, padding: tuple[int, int, int], first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    records, count = np.empty((size, 3), np.int32), len(first)
    if count < size:
        records[count:] = padding
    records[:count, 0], records[:count, 1], records[:count, 2] = first, *others
    return records


def _spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For counts (2, 3): the owners 0 0 1 1 1 and the places 0 1 0 1 2."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def _board_capacity(buckets: Buckets) -> int:
    """An upper bound on a step's records. Only the used part is ever written or copied."""
    limits, rows = buckets.limits, buckets.rows[-1]
    groups = 2 * cdiv(rows * limits.blocks_per_request, buckets.blocks[-1])  # any two in a row overfill one
    tiles = rows + cdiv(limits.max_tokens, buckets.queries[0]) + len(buckets.queries)
    return (
        rows
        + max(rows, buckets.tokens[-1])
        + groups * (rows + buckets.blocks[-1])
        + tiles * (buckets.queries[-1] + buckets.context[-1])
    )
