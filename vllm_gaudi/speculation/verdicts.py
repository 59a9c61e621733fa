"""Reads on the host the copy of the rows' progress that ends a speculative step."""

from collections.abc import Sequence

import numpy as np

from vllm_gaudi.device.base import Download
from vllm_gaudi.speculation.progress import Record
from vllm_gaudi.step.types import Request, Verdicts


def read_verdicts(verdicts: Verdicts, requests: Sequence[Request]) -> tuple[list[list[int]], dict[str, int], int]:
    """Waits. Gives each request's tokens, how many of its scheduled drafts were missing, and the width."""
    own = Record.of(verdicts.download.wait()[: len(requests)])
    counts = (own.accepted[:, 0] + 1).tolist()
    token_ids = [picked[:count] for picked, count in zip(own.picked.tolist(), counts, strict=True)]
    missing = (verdicts.scheduled_drafts - own.verified[:, 0]).tolist()
    by_request = {request.id: count for request, count in zip(requests, missing, strict=True) if count}
    return token_ids, by_request, own.picked.shape[1]


class LatestDrafts:
    """Where each row's next drafts are to be found, for a scheduler that asks. They come with the tokens."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, Download]] = {}

    def admit(self, row: int, request: Request) -> None:
        assert row not in self._places

    def release(self, row: int) -> None:
        self._places.pop(row, None)

    def note(self, rows: np.ndarray, download: Download) -> None:
        self._places.update((row, (place, download)) for place, row in enumerate(rows.tolist()))

    def by_row(self) -> dict[int, list[int]]:
        """Waits for the last step that was sampled."""
        downloads = {id(download): download for _, download in self._places.values()}
        records = {key: Record.of(download.wait()) for key, download in downloads.items()}
        drafts = {}
        for row, (place, download) in self._places.items():
            own = records[id(download)]
            drafts[row] = own.inputs[place, 1 : 1 + own.drafted[place, 0]].tolist()
        return drafts
