"""Stage 3: logits to tokens, on the device. It starts the copy to the host and does not wait for it."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Download
from vllm_gaudi.ops.sampling import apply_bitmask, candidates, gumbel_noise
from vllm_gaudi.sampling.constraints import Constraints
from vllm_gaudi.sampling.logprobs import write_report
from vllm_gaudi.sampling.options import Column, OptionTable, column, noise_keys
from vllm_gaudi.step.buckets import cdiv
from vllm_gaudi.step.layout import read
from vllm_gaudi.step.types import Batch, GrammarMask, Hidden, Needs, PromptSpan, Sampled

PROMPT_ROWS = 128  # prompt positions scored in one launch, which bounds the logits' memory


@dataclass(frozen=True)
class SamplerConfig:
    vocabulary: int
    top_logprobs: int = 20
    processed: bool = False  # report what was sampled from, instead of the model's own output
    normalize: bool = True  # report logprobs, instead of logits
    seed: int = 0


class Sample:
    """Writes `feed`. A greedy batch runs one graph; each of `Needs` adds one, for the whole batch."""

    def __init__(
        self, compute_logits: Callable[[Tensor], Tensor], config: SamplerConfig, compiler: Compiler, feed: Tensor
    ) -> None:
        self.compute_logits, self.config, self.compiler, self.feed = compute_logits, config, compiler, feed
        self.device = compiler.device
        rows = len(feed) - 1
        self.options = OptionTable(rows, config.vocabulary, config.seed, self.device)
        self.constraints = Constraints(rows, config.vocabulary, compiler)
        self._prompt_reports: dict[int, list[tuple[Download, int]]] = {}  # by row, until its prompt is done
        self._open_masks: dict[int, Tensor] = {}
        self._greedy = compiler.compile(self._pick_greedy)
        self._constrain = compiler.compile(self._pick_constrained)
        self._filter = compiler.compile(self._keep_candidates)
        self._draw = compiler.compile(self._pick_random)
        self._report = compiler.compile(self._write_report)
        self._score = compiler.compile(self._write_prompt_report)

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None = None) -> Sampled:
        batch, top = hidden.batch, self.config.top_logprobs
        for row, request in batch.admitted:
            self.options.set(row, request)
            self._prompt_reports.pop(row, None)
            if request.options.constrained:
                self.constraints.admit(row, request)
        for span in batch.prompt_spans:
            self._score_prompt(hidden.states, span)
        if not batch.sampling:
            return Sampled((), batch.waiting)

        ruler = self.compiler.ruler(batch.shape.samples, "samples")
        tokens, raw, previous = self._greedy(batch.board, ruler, hidden.states)
        if batch.needs or grammar:
            tokens = self._refine(batch, ruler, tokens, raw, previous, grammar)
        finished = {}
        if batch.prompt_spans:
            for row, request in zip(batch.sampling_rows.tolist(), batch.sampling, strict=True):
                if row in self._prompt_reports:
                    finished[request.id] = self._prompt_reports.pop(row)
        reported = top if batch.needs & Needs.LOGPROBS.value else None
        return Sampled(batch.sampling, batch.waiting, self.device.download(tokens), reported, finished, top)

    def _refine(
        self, batch: Batch, ruler: Tensor, tokens: Tensor, raw: Tensor, previous: Tensor, grammar: GrammarMask | None
    ) -> Tensor:
        """The final tokens, or their report."""
        needs, step = Needs(batch.needs), (batch.board, ruler, self.options.on_device())
        logits = raw
        if grammar or Needs.CONSTRAIN in needs:
            tokens, logits, raw = self._constrain(*step, raw, previous, self._bitmask(batch, grammar))
        if Needs.FILTER in needs:
            logits = self._filter(*step, logits)
        if Needs.DRAW in needs:
            tokens, logits = self._draw(*step, logits)
        if Needs.LOGPROBS in needs:
            return self._report(*step, logits if self.config.processed else raw, tokens)
        return tokens

    def open_mask(self, rows: int) -> Tensor:
        """A bitmask that allows every token."""
        if rows not in self._open_masks:
            self._open_masks[rows] = self.device.upload(self._open_bits(rows))
        return self._open_masks[rows]

    def _open_bits(self, rows: int) -> np.ndarray:
        return np.full((rows, cdiv(self.config.vocabulary, 32)), -1, np.int32)

    def _bitmask(self, batch: Batch, grammar: GrammarMask | None) -> Tensor:
        if grammar is None:
            return self.open_mask(batch.shape.samples)
        bits = self._open_bits(batch.shape.samples)
        places = {request.id: place for place, request in enumerate(batch.sampling)}
        for name, mask in zip(grammar.ids, grammar.bits[:, : bits.shape[1]], strict=False):
            if name in places:
                bits[places[name]] = np.pad(mask, (0, bits.shape[1] - len(mask)))
        return self.device.upload(bits)

    def _score_prompt(self, states: Tensor, span: PromptSpan) -> None:
        reports = self._prompt_reports.setdefault(span.row, [])
        for first in range(0, len(span.targets), PROMPT_ROWS):
            targets = span.targets[first : first + PROMPT_ROWS]
            pairs = np.zeros((PROMPT_ROWS, 2), np.int32)
            pairs[: len(targets), 0], pairs[: len(targets), 1] = span.first + first + np.arange(len(targets)), targets
            reports.append((self.device.download(self._score(states, self.device.upload(pairs))), len(targets)))

    # What follows is traced.

    def _logits(self, states: Tensor, indexes: Tensor) -> Tensor:
        return self.compute_logits(states.index_select(0, indexes)).float().contiguous()

    def _feed_best(self, rows: Tensor, scores: Tensor) -> Tensor:
        tokens = scores.argmax(-1).int()
        self.feed.index_copy_(0, rows, tokens)
        return tokens

    def _pick_greedy(self, board: Tensor, ruler: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        indexes, rows, _ = read(board, 0, ruler)
        logits, previous = self._logits(states, indexes), self.feed.index_select(0, rows)
        return self._feed_best(rows, logits), logits, previous

    def _pick_constrained(
        self, board: Tensor, ruler: Tensor, table: Tensor, raw: Tensor, previous: Tensor, bitmask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        _, rows, positions = read(board, 0, ruler)
        raw = apply_bitmask(raw, bitmask)  # vLLM's raw logprobs, too, come after the grammar
        logits = self.constraints.apply(raw, rows, positions, previous, table.index_select(0, rows))
        return self._feed_best(rows, logits), logits, raw

    def _keep_candidates(self, board: Tensor, ruler: Tensor, table: Tensor, logits: Tensor) -> Tensor:
        options = table.index_select(0, read(board, 0, ruler)[1])
        limits = (column(options, which) for which in (Column.MIN_P, Column.TOP_K, Column.TOP_P))
        return torch.where(candidates(_tempered(logits, options), *limits), logits, -torch.inf)

    def _pick_random(self, board: Tensor, ruler: Tensor, table: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        _, rows, positions = read(board, 0, ruler)
        options = table.index_select(0, rows)
        logits = _tempered(logits, options)
        noise = gumbel_noise(noise_keys(options), positions, logits.shape[1])
        noisy = logits - logits.amax(-1, keepdim=True) + noise  # large logits would round the noise away
        return self._feed_best(rows, torch.where(column(options, Column.TEMPERATURE) > 0, noisy, logits)), logits

    def _write_report(self, board: Tensor, ruler: Tensor, table: Tensor, logits: Tensor, tokens: Tensor) -> Tensor:
        own_ids = table.index_select(0, read(board, 0, ruler)[1])[:, int(Column.LOGPROB_IDS) :]
        return write_report(logits, tokens, self.config.top_logprobs, self.config.normalize, own_ids)

    def _write_prompt_report(self, states: Tensor, pairs: Tensor) -> Tensor:
        indexes, targets = pairs.long().unbind(1)
        return write_report(self._logits(states, indexes), targets, self.config.top_logprobs, self.config.normalize)


def _tempered(logits: Tensor, options: Tensor) -> Tensor:
    temperature = column(options, Column.TEMPERATURE)
    return logits / torch.where(temperature > 0, temperature, 1.0)
