"""Reads on the host what the sampler has copied there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vllm_gaudi.device.base import Download
from vllm_gaudi.sampling.logprobs import Report, read_prompt_reports, read_report
from vllm_gaudi.step.head import Pending
from vllm_gaudi.step.types import Logprobs, StepResult

PromptReports = Mapping[str, Sequence[Report]]  # by request id


@dataclass(frozen=True)
class Sampled(Pending):
    tokens: Download | None = None  # int32 [samples], unless the report holds them
    report: Report | None = None
    prompt_reports: PromptReports = field(default_factory=dict)

    def wait(self, request_ids: list[str]) -> StepResult:
        logprobs = self._wait_for_logprobs(rows_per_request=1)
        token_ids: list[list[int]] = []
        if self.tokens is not None:
            token_ids = self.tokens.wait()[: len(self.requests), None].tolist()
        elif logprobs is not None:
            token_ids = logprobs.token_ids[:, :1].tolist()
        token_ids += [[] for _ in self.prefilling]
        return StepResult(request_ids, token_ids, logprobs, self._wait_for_prompt_logprobs())

    def _wait_for_logprobs(self, rows_per_request: int) -> Logprobs | None:
        if self.report is None:
            return None
        wanted = max(request.options.best_logprobs for request in self.requests)
        own_ids = [request.options.logprob_token_ids for request in self.requests for _ in range(rows_per_request)]
        return read_report(self.report, wanted, own_ids)

    def _wait_for_prompt_logprobs(self) -> dict[str, Logprobs]:
        if not self.prompt_reports:
            return {}
        return {
            request.id: read_prompt_reports(self.prompt_reports[request.id], request.options.prompt_logprobs or 0)
            for request in self.requests
            if request.id in self.prompt_reports
        }
