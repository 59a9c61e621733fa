"""The immutable values that the stages pass on. They are all that the stages share."""

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.device.base import Download
from vllm_gaudi.step.layout import Shape

MAX_BAD_WORD_TOKENS = 2048  # in all of a request's bad words that are longer than one token
MAX_LOGPROB_TOKEN_IDS = 256


class Needs(enum.IntFlag):
    """The sampler graphs that a request needs beyond the greedy pick."""

    CONSTRAIN = 1
    FILTER = 2
    DRAW = 4
    LOGPROBS = 8


@dataclass(frozen=True)
class Options:
    """A request's sampling options, with vLLM's meanings. The defaults are greedy."""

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
    logprobs: int | None = None  # how many of the best tokens to report
    logprob_token_ids: Sequence[int] = ()  # report these instead
    prompt_logprobs: int | None = None

    @property
    def constrained(self) -> bool:
        penalised = self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1
        return bool(penalised or self.logit_bias or self.allowed_token_ids or self.bad_words or self.min_tokens)

    @property
    def needs(self) -> int:
        drawn = self.temperature > 0
        return int(
            Needs.CONSTRAIN * self.constrained
            | Needs.FILTER * (drawn and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0))
            | Needs.DRAW * drawn
            | Needs.LOGPROBS * (self.logprobs is not None or bool(self.logprob_token_ids))
        )


@dataclass(frozen=True)
class Request:
    """A request as it is admitted: new, or back from preemption."""

    id: str
    tokens: np.ndarray  # the prompt, then any output so far; later tokens exist only on the device
    prompt_length: int
    options: Options = Options()

    @property
    def wants_prompt_logprobs(self) -> bool:
        return self.options.prompt_logprobs is not None and len(self.tokens) == self.prompt_length


@dataclass(frozen=True)
class StepPlan:
    """The scheduler's decision, applied in the order of these fields."""

    released: Collection[str] = ()  # finished, aborted or preempted
    admitted: Sequence[Request] = ()
    new_blocks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    ids: Sequence[str] = ()  # the requests that run, with for each:
    starts: Sequence[int] = ()  # the position of its first token in this step
    counts: Sequence[int] = ()  # and its number of tokens


class PromptSpan(NamedTuple):
    """Prompt tokens of this step whose logprobs are wanted."""

    row: int
    first: int  # in the flat batch, of the token before the first target
    targets: np.ndarray


@dataclass(frozen=True)
class Batch:
    shape: Shape
    board: Tensor
    real_tokens: int
    sampling: Sequence[Request]  # the requests that get a token, in the order of the board's samples
    sampling_rows: np.ndarray
    waiting: Sequence[str]  # the requests that are still in mid-prompt
    needs: int
    admitted: Sequence[tuple[int, Request]]  # with their rows
    prompt_spans: Sequence[PromptSpan]


@dataclass(frozen=True)
class Hidden:
    batch: Batch
    states: Tensor  # [capacity, hidden]; the batch's tokens are its top rows


@dataclass(frozen=True)
class GrammarMask:
    ids: Sequence[str]
    bits: np.ndarray  # int32 [len(ids), words]: 32 tokens to a word, set if allowed


@dataclass(frozen=True)
class Sampled:
    """Copies under way to the host, and the snapshot needed to read them."""

    requests: Sequence[Request]
    waiting: Sequence[str]
    tokens: Download | None = None  # int32 [samples], or a logprob report if `top` is set
    top: int | None = None  # how many of the best tokens the report lists
    prompt_reports: Mapping[str, Sequence[tuple[Download, int]]] = field(default_factory=dict)  # with real rows
    prompt_top: int = 0


class Logprobs(NamedTuple):
    token_ids: np.ndarray  # int32 [positions, 1 + wanted]: the actual token first
    values: np.ndarray  # float32, the same shape
    ranks: np.ndarray  # int32 [positions], of the actual token


@dataclass(frozen=True)
class StepResult:
    ids: list[str]
    tokens: list[list[int]]  # one token each; none for a request in mid-prompt
    logprobs: Logprobs | None = None  # rows follow `ids`, for those that got a token
    prompt_logprobs: Mapping[str, Logprobs] = field(default_factory=dict)
