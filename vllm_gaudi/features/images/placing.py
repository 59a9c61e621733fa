"""Says which of a step's tokens stand for images, and what follows for attention."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.features.images.model import IMAGE_EMBEDDINGS, IS_IMAGE
from vllm_gaudi.features.images.pool import ImagePool
from vllm_gaudi.features.images.tower import Image
from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.part import Part, StepReader, StepWriter
from vllm_gaudi.step.types import ExtraLaunch, FlatBatch, Request, Run

IMAGE_FLAGS = "Allow smaller images, with --mm-processor-kwargs, or pass --language-model-only"


class RequestImages(NamedTuple):
    images: Sequence[Image]


class ImageSlots(NamedTuple):
    slots: Column  # of each token's embedding in the pool; 0 for text


IMAGE_SLOTS = Section(ImageSlots)


class _Overlap(NamedTuple):
    image: Image
    own: slice  # those of its tokens that are in the step
    token_indexes: np.ndarray


class ImagePlacer(Part):
    """A request's images stay in the pool after its release, for other requests."""

    sections = (IMAGE_SLOTS,)
    when_out_of_memory = ("encoding the largest image", IMAGE_FLAGS)

    def __init__(self, pool: ImagePool, two_way: bool) -> None:
        """If `two_way`, some layers let a token see all consecutive ones of its image."""
        self.pool = pool
        self.has_known_sizes = pool.tower.has_known_sizes
        self._two_way = two_way

    def write(self, step: StepWriter) -> None:
        overlaps = [overlap for run in step.prompt_runs for overlap in _overlaps(run, step.requests[run.row])]
        slots = np.zeros(step.batch.num_tokens, np.int32)
        for image, own, token_indexes in overlaps:
            step.launches += self.pool.reserve(image)
            slots[token_indexes] = self.pool.slots_by_key[image.key][own]
        step.records[IMAGE_SLOTS] = ImageSlots(slots)
        if self._two_way and overlaps:
            step.batch = replace(step.batch, last_visible=_last_visible(step.batch, step.prompt_runs, overlaps))

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        slots = step.read(IMAGE_SLOTS).slots
        return {IMAGE_EMBEDDINGS: self.pool.read(slots), IS_IMAGE: slots > 0}

    def warmup_launches(self) -> Sequence[ExtraLaunch]:
        return self.pool.rehearsals()


def _overlaps(run: Run, request: Request) -> Iterator[_Overlap]:
    attached = request.attached(RequestImages)
    for image in attached.images if attached else ():
        own, token_indexes = run.overlap(image.positions)
        if len(token_indexes):
            yield _Overlap(image, own, token_indexes)


def _last_visible(batch: FlatBatch, prompt_runs: Sequence[Run], overlaps: Sequence[_Overlap]) -> np.ndarray:
    last_visible = np.zeros(batch.num_tokens, np.int64)  # nothing reads those of decoding requests
    for run in prompt_runs:
        last_visible[run.first_token : run.first_token + run.length] = np.arange(run.start, run.end)
    for image, own, token_indexes in overlaps:
        ends = image.positions[np.diff(image.positions, append=-1) != 1]  # of each stretch of consecutive tokens
        assert image.positions[own][-1] in ends, "a chunk ends within an image"
        last_visible[token_indexes] = ends[ends.searchsorted(image.positions[own])]
    return last_visible
