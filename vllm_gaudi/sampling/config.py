"""Defines what the sampler is told at start-up."""

from dataclasses import dataclass
from functools import cached_property

from vllm_gaudi.step.buckets import Ladder, round_up

_FEW_LOGPROBS = 20
_LOGPROB_STEP = 8


@dataclass(frozen=True)
class SamplerConfig:
    vocabulary: int
    max_logprobs: int = 20
    processed: bool = False  # report what was sampled from, instead of the model's own output
    normalize: bool = True  # report logprobs, instead of logits
    seed: int = 0
    thinking_start: tuple[int, ...] = ()  # the tokens that begin reasoning, if the server knows any
    thinking_ends: tuple[tuple[int, ...], ...] = ()  # the first is the one to force

    @cached_property
    def logprob_buckets(self) -> Ladder:
        """Gives the numbers of best tokens that a report can list.

        A high limit must not burden those who ask for few.
        """
        sizes = []
        size = _FEW_LOGPROBS
        while size * _LOGPROB_STEP <= self.max_logprobs:
            sizes.append(size)
            size *= _LOGPROB_STEP
        return (*sizes, self.max_logprobs)

    def for_logprobs(self, wanted: int) -> int:
        return round_up(self.logprob_buckets, wanted)
