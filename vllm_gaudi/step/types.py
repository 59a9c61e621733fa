"""Defines the immutable values that the stages pass on, in the order in which a step makes them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vllm_gaudi.step.context import HostAttention, StepContext
from vllm_gaudi.step.options import Options
from vllm_gaudi.step.shapes import Recipe, Shape

Attachment = TypeVar("Attachment")
MOST_SAVED = 3  # snapshots, by one chunk


@dataclass(frozen=True)
class Request:
    """It is a request as it is admitted: new, or back from preemption."""

    id: str
    token_ids: np.ndarray  # the prompt, then any output so far; later tokens exist only on the device
    prompt_length: int
    options: Options = field(default_factory=Options)
    attachments: Mapping[type, Any] = field(default_factory=dict)  # what features need of it, by its type
    without_token: np.ndarray | None = None  # the positions of its prompt that came as embeddings

    def attached(self, kind: type[Attachment]) -> Attachment | None:
        return self.attachments.get(kind)

    def with_attached(self, attachment: object) -> "Request":
        return replace(self, attachments={**self.attachments, type(attachment): attachment})

    @property
    def prompt_tokens(self) -> np.ndarray:
        prompt = self.token_ids[: self.prompt_length]
        return prompt if self.without_token is None else np.delete(prompt, self.without_token)

    @property
    def wants_prompt_logprobs(self) -> bool:
        """A request that resumes with output has had them already."""
        return self.options.prompt_logprobs is not None and len(self.token_ids) == self.prompt_length


class SnapshotUse(NamedTuple):
    """Says which snapshots of the state layers a chunk reads and writes. No step does both to the same one."""

    loaded: int  # the one that it starts from, or 0 for none
    saved: Mapping[int, int]  # by the number of the request's tokens that each is to have seen


@dataclass(frozen=True)
class StepPlan:
    """Holds the scheduler's decision. Requests are released, admitted and given blocks, in that order."""

    released: Collection[str] = ()  # finished, aborted or preempted
    admitted: Sequence[Request] = ()
    new_blocks: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # for each cache group
    request_ids: Sequence[str] = ()  # the requests that run, with for each:
    num_computed_tokens: Sequence[int] = ()  # the position of its first token, if no draft in flight is rejected
    num_scheduled_tokens: Sequence[int] = ()
    snapshots: Mapping[str, SnapshotUse] = field(default_factory=dict)
    stays_on_rank: bool = False  # as the steps of warm-up do, which each rank runs by itself


class Overlap(NamedTuple):
    own: slice  # those of some positions that lie in a run
    token_indexes: np.ndarray  # theirs in the flat batch


class Run(NamedTuple):
    """It is consecutive tokens of one request."""

    row: int
    first_token: int  # the first one's index in the flat batch
    start: int  # its position
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length

    def overlap(self, positions: np.ndarray) -> Overlap:
        """The positions ascend."""
        own = slice(*positions.searchsorted((self.start, self.end)))
        return Overlap(own, positions[own] + (self.first_token - self.start))

    def slice(self, skipped: int, length: int) -> "Run":
        """Gives at most `length` tokens, after the first `skipped`."""
        return Run(self.row, self.first_token + skipped, self.start + skipped, min(length, self.length - skipped))


class Spans(NamedTuple):
    """Holds for each of some rows, the positions within which its queries lie."""

    rows: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray

    def runs(self, queries: int = 1) -> list[Run]:
        """Gives a run for each span, with first tokens that are `queries` apart."""
        bounds = zip(*(column.tolist() for column in self), strict=True)
        return [Run(row, index * queries, first, last + 1 - first) for index, (row, first, last) in enumerate(bounds)]


@dataclass(frozen=True)
class FlatBatch:
    """Holds a step's tokens before padding: first the requests that decode, or have a single token, then the chunks.

    Under speculation each decode is followed by its drafts, and the host knows only bounds for their positions.
    """

    decodes: Spans
    chunks: Sequence[Run]
    num_tokens: int
    num_samples: int
    decode_query_len: int = 1  # of a decode: its own token and its drafts
    drafting: Spans | None = None  # of the drafter's passes: one for each sample
    last_visible: np.ndarray | None = None  # if any token sees the rest of an image: the last position that each sees
    snapshots: Mapping[int, SnapshotUse] = field(default_factory=dict)  # by row

    def without_decodes(self) -> "FlatBatch":
        return replace(self, decodes=Spans(*(column[:0] for column in self.decodes)))

    def rows(self) -> np.ndarray:
        """Gives the row of each token."""
        decodes = self.decodes.rows.repeat(self.decode_query_len)
        return np.concatenate([decodes, *(np.full(run.length, run.row) for run in self.chunks)])

    def looks_ahead(self, run: Run) -> bool:
        """Says whether any of its tokens sees a later one."""
        if self.last_visible is None:
            return False
        return bool((self.last_visible[run.first_token :][: run.length] > np.arange(run.start, run.end)).any())

    def positions(self) -> np.ndarray:
        assert self.decode_query_len == 1, "only the device knows them"
        return np.concatenate([self.decodes.firsts, *(np.arange(run.start, run.end) for run in self.chunks)])


class ExtraLaunch(NamedTuple):
    """It is work of a part that has recipes of its own, as an image's tower has."""

    run: Callable[[], None]
    recipe: Recipe


@dataclass(frozen=True)
class Batch:
    shape: Shape
    buffer: Tensor  # see `layout`
    host_attention: HostAttention
    num_tokens: int  # without padding
    sampling: Sequence[Request]  # the requests that get a token, in the order of the buffer's samples
    sampling_rows: np.ndarray
    prefilling: Sequence[str]  # the requests that are still in mid-prompt
    prompt_runs: Sequence[Run]  # the tokens that came from the host
    scheduled_drafts: np.ndarray | None = None  # under speculation, for each sample
    drafting_attention: HostAttention = ()  # as `host_attention`, for the drafter's passes
    launches: Sequence[ExtraLaunch] = ()  # which come before the model
    stays_on_rank: bool = False
    warms_up: bool = False

    def unless_warming_up(self, real_tokens: int) -> int | None:
        """See `StepContext.real_tokens`."""
        return None if self.warms_up else real_tokens


@dataclass(frozen=True)
class Hidden:
    batch: Batch
    states: Tensor  # [most tokens, hidden], of this step alone; only the batch's rows at the top are set
    step: StepContext | None = None  # for a drafter to run on
    inner_states: tuple[Tensor, ...] = ()  # [tokens, hidden] of some layers, if a drafter wants them


@dataclass(frozen=True)
class GrammarMask:
    request_ids: Sequence[str]
    bits: np.ndarray  # int32 [masks, words]: 32 tokens to a word, set if allowed. One more for each scheduled draft.
    follows_drafts: bool = False  # whether those were made from the real drafts
    has_all_drafts: bool = False  # whether there is also room for the masks of drafts that are not scheduled


class Logprobs(NamedTuple):
    token_ids: np.ndarray  # int32 [positions, 1 + wanted]: the actual token first
    values: np.ndarray  # float32, the same shape
    ranks: np.ndarray  # int32 [positions], of the actual token


@dataclass(frozen=True)
class StepResult:
    request_ids: list[str]
    token_ids: list[list[int]]  # one each, and any accepted drafts before it; none for a request in mid-prompt
    logprobs: Logprobs | None = None  # rows follow `request_ids`, for those that got a token
    prompt_logprobs: Mapping[str, Logprobs] = field(default_factory=dict)
    decode_query_len: int = 1  # the rows of `logprobs` for each request, of which the first belong to its tokens
    verified_drafts: list[int] | None = None  # for each request: those that were scheduled, made and verified
    pooled: list[Tensor | None] | None = None  # of a pooling model; None for a request in mid-prompt
