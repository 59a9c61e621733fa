"""Reads on the host the copy of the rows' progress that ends a speculative step."""

from dataclasses import dataclass

import numpy as np

from vllm_gaudi.device.base import Download
from vllm_gaudi.features.speculation.progress import Record
from vllm_gaudi.sampling.sampled import Sampled
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Request, StepResult


@dataclass(frozen=True, kw_only=True)
class Verdicts(Sampled):
    """Holds what became of a step's drafts. The report has a row for each decoding token and each draft."""

    progress: Download

    def wait(self, request_ids: list[str]) -> StepResult:
        own = Record.of(self.progress.wait()[: len(self.requests)])
        decode_query_len = own.picked.shape[1]
        counts = (own.accepted[:, 0] + 1).tolist()
        token_ids = [picked[:count] for picked, count in zip(own.picked.tolist(), counts, strict=True)]
        token_ids += [[] for _ in self.prefilling]
        return StepResult(
            request_ids,
            token_ids,
            logprobs=self._wait_for_logprobs(decode_query_len),
            prompt_logprobs=self._wait_for_prompt_logprobs(),
            decode_query_len=decode_query_len,
            verified_drafts=own.verified[:, 0].tolist() + [0] * len(self.prefilling),
        )


class LatestDrafts(Part):
    """Says where each row's next drafts are to be found, for a scheduler that asks. They come with the tokens."""

    def __init__(self) -> None:
        self._request_ids: dict[int, str] = {}
        self._places: dict[int, tuple[int, Download]] = {}

    def admit(self, row: int, request: Request) -> None:
        self._request_ids[row] = request.id

    def release(self, row: int) -> None:
        self._places.pop(row, None)

    def note(self, rows: np.ndarray, download: Download) -> None:
        self._places.update((row, (place, download)) for place, row in enumerate(rows.tolist()))

    def by_request_id(self) -> dict[str, list[int]]:
        """Waits for the last step that was sampled."""
        downloads = {id(download): download for _, download in self._places.values()}
        records = {key: Record.of(download.wait()) for key, download in downloads.items()}
        drafts = {}
        for row, (place, download) in self._places.items():
            own = records[id(download)]
            drafts[self._request_ids[row]] = own.inputs[place, 1 : 1 + own.drafted[place, 0]].tolist()
        return drafts
