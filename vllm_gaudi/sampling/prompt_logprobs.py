"""Scores prompts, chunk by chunk, and holds each one's reports until its last chunk has run."""

from collections.abc import Callable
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
        finished = {}
        for run in hidden.batch.prompt_runs:
            if prompt := self._prompts.get(run.row):
                self._score_run(hidden.states, run, prompt)
                if run.end == prompt.request.prompt_length:
                    finished[prompt.request.id] = self._prompts.pop(run.row).reports
        return finished

    def _score_run(self, states: Tensor, run: Run, prompt: _Prompt) -> None:
        for done in range(0, run.length, POSITIONS_PER_LAUNCH):
            part = run.slice(done, POSITIONS_PER_LAUNCH)
            targets = prompt.request.token_ids[part.start + 1 : part.end + 1]  # the prompt's last token has none
            if len(targets):
                pairs = np.zeros((POSITIONS_PER_LAUNCH, 2), np.int32)
                pairs[: len(targets), 0] = part.first_token + np.arange(len(targets))
                pairs[: len(targets), 1] = targets
                report = self._score(states, self._device.upload(pairs), prompt.best)
                prompt.reports.append(Report(self._device.download(report), len(targets), prompt.best))

    def _write_report(self, states: Tensor, pairs: Tensor, best: int) -> Tensor:
        token_indexes, targets = pairs.long().unbind(1)
        return write_report(self._logits_at(states, token_indexes), targets, best, self._config.normalize)
