"""The immutable values that the stages pass on, in the order in which a step makes them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.device.base import Download
from vllm_gaudi.step.context import StepContext
from vllm_gaudi.step.options import Options
from vllm_gaudi.step.shapes import Recipe, Shape


class Image(NamedTuple):
    key: str  # equal for equal images, in any request
    positions: np.ndarray  # of the tokens that stand for it, ascending
    data: Any  # for the tower


class Pooling(NamedTuple):
    """What a request wants in place of a next token."""

    of_every_token: bool = False  # or else of one vector
    second_text: int | None = None  # the position at which that of a pair begins
    params: Any = None  # for the head


@dataclass(frozen=True)
class Request:
    """A request as it is admitted: new, or back from preemption."""

    id: str
    token_ids: np.ndarray  # the prompt, then any output so far; later tokens exist only on the device
    prompt_length: int
    options: Options = field(default_factory=Options)
    adapter: Any = None  # with LoRA: a `lora.adapter.Adapter`
    images: Sequence[Image] = ()
    axis_shifts: np.ndarray | None = None  # [3, prompt + 1], see `layout`; the last holds for all later tokens
    pooling: Pooling | None = None

    @property
    def wants_prompt_logprobs(self) -> bool:
        """One that resumes with output has had them already."""
        return self.options.prompt_logprobs is not None and len(self.token_ids) == self.prompt_length


@dataclass(frozen=True)
class StepPlan:
    """The scheduler's decision. Requests are released, admitted and given blocks, in that order."""

    released: Collection[str] = ()  # finished, aborted or preempted
    admitted: Sequence[Request] = ()
    new_blocks: Mapping[str, Sequence[Sequence[int]]] = field(default_factory=dict)  # for each cache group
    request_ids: Sequence[str] = ()  # the requests that run, with for each:
    num_computed_tokens: Sequence[int] = ()  # the position of its first token, if no draft in flight is rejected
    num_scheduled_tokens: Sequence[int] = ()
    dropped_images: Collection[str] = ()  # keys whose embeddings make room for this step's
    stays_in_stage: bool = False  # of a pipeline, as the steps of warm-up do


class Run(NamedTuple):
    """Consecutive tokens of one request."""

    row: int
    first_token: int  # the first one's index in the flat batch
    start: int  # its position
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length

    def part(self, skipped: int, length: int) -> "Run":
        """At most `length` tokens, after the first `skipped`."""
        return Run(self.row, self.first_token + skipped, self.start + skipped, min(length, self.length - skipped))


class Spans(NamedTuple):
    """For each of some rows, the positions within which its queries lie."""

    rows: np.ndarray
    firsts: np.ndarray
    lasts: np.ndarray


@dataclass(frozen=True)
class FlatBatch:
    """A step's tokens before padding: first the requests that have a single one, then the chunks.

    Under speculation each single is followed by its drafts, and the host knows only bounds for their positions.
    """

    singles: Spans
    chunks: Sequence[Run]
    num_tokens: int
    num_samples: int
    width: int = 1  # a single and its drafts
    drafting: Spans | None = None  # of the drafter's passes: one for each sample
    horizons: np.ndarray | None = None  # if any token sees the rest of an image: the last position that each sees

    def rows(self) -> np.ndarray:
        """Of each token."""
        singles = self.singles.rows.repeat(self.width)
        return np.concatenate([singles, *(np.full(run.length, run.row) for run in self.chunks)])

    def looks_ahead(self, run: Run) -> bool:
        """Whether any of its tokens sees a later one."""
        if self.horizons is None:
            return False
        return bool((self.horizons[run.first_token :][: run.length] > np.arange(run.start, run.end)).any())

    def positions(self) -> np.ndarray:
        assert self.width == 1, "only the device knows them"
        return np.concatenate([self.singles.firsts, *(np.arange(run.start, run.end) for run in self.chunks)])


class TowerLaunch(NamedTuple):
    """An image, or a part of one, that the tower takes at once."""

    run: Callable[[], Tensor]  # gives [tokens and any padding, width]
    tokens: int
    recipe: Recipe


class Encoding(NamedTuple):
    launch: TowerLaunch
    slots: np.ndarray  # where the image pool keeps its tokens


@dataclass(frozen=True)
class Batch:
    shape: Shape
    buffer: Tensor  # see `layout`
    host_attention: list[Any]  # see `StepContext`
    num_tokens: int  # without padding
    sampling: Sequence[Request]  # the requests that get a token, in the order of the buffer's samples
    sampling_rows: np.ndarray
    prefilling: Sequence[str]  # the requests that are still in mid-prompt
    prompt_runs: Sequence[Run]  # the tokens that came from the host
    scheduled_drafts: np.ndarray | None = None  # under speculation, for each sample
    drafting_attention: Sequence[Any] = ()  # as `host_attention`, for the drafter's passes
    encodings: Sequence[Encoding] = ()  # of the images that the pool lacks
    stays_in_stage: bool = False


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


class Report(NamedTuple):
    """Logprobs under way to the host; see `sampling.logprobs`."""

    download: Download
    length: int  # its rows without padding
    best: int  # how many of the best tokens each row lists


class Verdicts(NamedTuple):
    """What became of a step's drafts, under way to the host; see `speculation.progress`."""

    download: Download
    scheduled_drafts: np.ndarray
    report: Report | None  # it has a row for each single and each draft


@dataclass(frozen=True)
class Sampled:
    """Copies under way to the host, and the snapshot needed to read them."""

    requests: Sequence[Request]
    prefilling: Sequence[str]
    tokens: Download | Report | Verdicts | None = None  # int32 [samples], or what holds them; None without samples
    prompt_reports: Mapping[str, Sequence[Report]] = field(default_factory=dict)


class Stretch(NamedTuple):
    """Some rows of final states under way to the host."""

    download: Download
    rows: slice


@dataclass(frozen=True)
class Pooled:
    """As `Sampled`, for a pooling model."""

    requests: Sequence[Request]
    prefilling: Sequence[str]
    states: Sequence[Sequence[Stretch]]  # for each request: its one vector, or its chunks
    head: Callable[[Sequence[Request], Sequence[Tensor]], Sequence[Tensor]]  # makes their results, on the host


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
    width: int = 1  # the rows of `logprobs` for each request, of which the first belong to its tokens
    missing_drafts: Mapping[str, int] = field(default_factory=dict)  # scheduled, but not made or not verified
    pooled: list[Tensor | None] | None = None  # of a pooling model; None for a request in mid-prompt
