"""Scores prompts, chunk by chunk, and holds each one's reports until its last chunk has run."""

from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.logprobs import Report, write_report
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Hidden, Request, Run

POSITIONS_PER_LAUNCH = 128  # which bounds the logits' memory


class _Prompt(NamedTuple):
    request: Request
    best: int
    reports: list[Report]


class PromptLogprobs(Part):
    def __init__(
        self, logits_at: Callable[[Tensor, Tensor], Tensor], config: SamplerConfig, compiler: Compiler
    ) -> None:
        self._logits_at = logits_at
        self._config = config
        self._device = compiler.device
        self._prompts: dict[int, _Prompt] = {}  # by row
        self._score = compiler.compile(self._write_report)

    def admit(self, row: int, request: Request) -> None:
        if request.wants_prompt_logprobs:
            self._prompts[row] = _Prompt(request, self._config.for_logprobs(request.options.prompt_logprobs or 0), [])

    def release(self, row: int) -> None:
        self._prompts.pop(row, None)

    def __call__(self, hidden: Hidden) -> dict[str, list[Report]]:
        """Scores this step's part of each prompt. Gives all reports of the prompts that end here, by request id."""
        runs = [run for run in hidden.batch.prompt_runs if run.row in self._prompts]
        for best in sorted({self._prompts[run.row].best for run in runs}):
            for launch in self._launches([run for run in runs if self._prompts[run.row].best == best]):
                self._score_runs(hidden.states, launch, best)
        ended = [run.row for run in runs if run.end == self._prompts[run.row].request.prompt_length]
        return {prompt.request.id: prompt.reports for prompt in map(self._prompts.pop, ended)}

    def _launches(self, runs: list[Run]) -> list[list[Run]]:
        """Short runs share a launch."""
        launches: list[list[Run]] = []
        room = 0
        for run in runs:
            scored = min(run.length, self._prompts[run.row].request.prompt_length - 1 - run.start)  # the last has none
            done = 0
            while done < scored:
                if not room:
                    launches.append([])
                    room = POSITIONS_PER_LAUNCH
                part = run.slice(done, min(room, scored - done))
                launches[-1].append(part)
                done += part.length
                room -= part.length
        return launches

    def _score_runs(self, states: Tensor, runs: list[Run], best: int) -> None:
        firsts = list(accumulate((run.length for run in runs[:-1]), initial=0))
        pairs = np.zeros((POSITIONS_PER_LAUNCH, 2), np.int32)
        for run, first in zip(runs, firsts, strict=True):
            own = pairs[first : first + run.length]
            own[:, 0] = run.first_token + np.arange(run.length)
            own[:, 1] = self._prompts[run.row].request.token_ids[run.start + 1 : run.end + 1]
        download = self._device.download(self._score(states, self._device.upload(pairs), best))
        for run, first in zip(runs, firsts, strict=True):
            self._prompts[run.row].reports.append(Report(download, run.length, best, first))

    def _write_report(self, states: Tensor, pairs: Tensor, best: int) -> Tensor:
        token_indexes, targets = pairs.long().unbind(1)
        return write_report(self._logits_at(states, token_indexes), targets, best, self._config.normalize)
