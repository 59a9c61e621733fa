"""For the prepare stage: which of a step's tokens stand for images, and what follows for positions and attention."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vllm_gaudi.images.pool import ImagePool
from vllm_gaudi.step.buckets import Limits
from vllm_gaudi.step.layout import AxisShifts, ImageSlots
from vllm_gaudi.step.types import Encoding, FlatBatch, Image, Request, Run


class Placed(NamedTuple):
    records: list[tuple]  # of the sections for each token
    encodings: list[Encoding]
    horizons: np.ndarray | None  # see `FlatBatch`


class _Overlap(NamedTuple):
    image: Image
    own: slice  # those of its tokens that are in the step
    token_indexes: np.ndarray


class ImagePlacer:
    def __init__(self, pool: ImagePool, limits: Limits, two_way: bool) -> None:
        """If `two_way`, some layers let a token see all consecutive ones of its image."""
        self.pool = pool
        self._two_way = two_way
        self._last_shifts = np.zeros((3, limits.max_rows), np.int32) if limits.axis_shifts else None

    def admit(self, row: int, request: Request) -> None:
        if self._last_shifts is not None:
            self._last_shifts[:, row] = 0 if request.axis_shifts is None else request.axis_shifts[:, -1]

    def release(self, row: int) -> None:
        """Its images stay in the pool, for other requests."""

    def __call__(self, batch: FlatBatch, prompt_runs: Sequence[Run], requests: Mapping[int, Request]) -> Placed:
        overlaps = [overlap for run in prompt_runs for overlap in _overlaps(run, requests[run.row])]
        slots = np.zeros(batch.num_tokens, np.int32)
        encodings = []
        for image, own, token_indexes in overlaps:
            encodings += self.pool.reserve(image)
            slots[token_indexes] = self.pool.slots_by_key[image.key][own]
        records: list[tuple] = [ImageSlots(slots)]
        if self._last_shifts is not None:
            records.append(_axis_shifts(self._last_shifts[:, batch.rows()], prompt_runs, requests))
        horizons = _horizons(batch, prompt_runs, overlaps) if self._two_way and overlaps else None
        return Placed(records, encodings, horizons)


def _overlaps(run: Run, request: Request) -> Iterator[_Overlap]:
    for image in request.images:
        own = slice(*image.positions.searchsorted((run.start, run.end)))
        if own.start < own.stop:
            yield _Overlap(image, own, image.positions[own] + (run.first_token - run.start))


def _axis_shifts(shifts: np.ndarray, prompt_runs: Sequence[Run], requests: Mapping[int, Request]) -> AxisShifts:
    """`shifts` are those of tokens after the prompt."""
    for run in prompt_runs:
        if (of_prompt := requests[run.row].axis_shifts) is not None:
            own = of_prompt[:, run.start : run.end]
            shifts[:, run.first_token : run.first_token + own.shape[1]] = own
    return AxisShifts(*shifts)


def _horizons(batch: FlatBatch, prompt_runs: Sequence[Run], overlaps: Sequence[_Overlap]) -> np.ndarray:
    horizons = np.zeros(batch.num_tokens, np.int64)  # nothing reads those of decoding requests
    for run in prompt_runs:
        horizons[run.first_token : run.first_token + run.length] = np.arange(run.start, run.end)
    for image, own, token_indexes in overlaps:
        ends = image.positions[np.diff(image.positions, append=-1) != 1]  # of each stretch of consecutive tokens
        assert image.positions[own][-1] in ends, "a chunk ends within an image"
        horizons[token_indexes] = ends[ends.searchsorted(image.positions[own])]
    return horizons
