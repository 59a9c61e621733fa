"""Defines a request's sampling options."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from vllm_gaudi.ops.sortless import MOST_TOP_K

MAX_BAD_WORD_TOKENS = 2048  # in all of a request's bad words that are longer than one token
MAX_LOGPROB_TOKEN_IDS = 256


class Needs(enum.IntFlag):
    """Holds the sampler graphs that a request needs beyond the greedy pick."""

    NOTHING = 0
    CONSTRAIN = 1
    FILTER = 2
    DRAW = 4
    LOGPROBS = 8
    # These say which of the filter's graphs can serve it.
    TOP_P_OF_ALL = 16
    LARGE_TOP_K = 32


@dataclass(frozen=True)
class Options:
    """Holds a request's sampling options, with vLLM's meanings. The defaults are greedy."""

    temperature: float = 0.0
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()  # empty allows all
    bad_words: Sequence[Sequence[int]] = ()
    min_tokens: int = 0
    stop_token_ids: Collection[int] = ()  # held back until min_tokens
    thinking_budget: int | None = None  # tokens in one stretch of reasoning, after which its end is forced
    logprobs: int | None = None  # how many of the best tokens to report
    logprob_token_ids: Sequence[int] = ()  # report these instead
    prompt_logprobs: int | None = None

    @property
    def constrained(self) -> bool:
        penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        masked = self.allowed_token_ids or self.bad_words or self.min_tokens or self.thinking_budget is not None
        return bool(penalised or masked or self.logit_bias)

    @property
    def needs(self) -> Needs:
        needs = Needs.NOTHING
        if self.constrained:
            needs |= Needs.CONSTRAIN
        if self.temperature > 0:
            needs |= Needs.DRAW
            if self.top_k > 0 or self.top_p < 1 or self.min_p > 0:
                needs |= Needs.FILTER
            if self.top_k > MOST_TOP_K:
                needs |= Needs.LARGE_TOP_K
            elif self.top_p < 1 and self.top_k <= 0:
                needs |= Needs.TOP_P_OF_ALL
        if self.logprobs is not None or self.logprob_token_ids:
            needs |= Needs.LOGPROBS
        return needs

    @property
    def best_logprobs(self) -> int:
        """Says how many of the best tokens to report with each sampled one."""
        return 0 if self.logprob_token_ids else self.logprobs or 0
