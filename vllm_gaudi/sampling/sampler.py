"""Turns hidden states into tokens, on the device."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.constraints import Constraints
from vllm_gaudi.sampling.filters import Filter, Filters, keep_candidates
from vllm_gaudi.sampling.grammar import GrammarBits
from vllm_gaudi.sampling.logprobs import Report, write_report
from vllm_gaudi.sampling.options import OptionTable, logprob_token_ids, pick_random
from vllm_gaudi.sampling.prompt_logprobs import PromptLogprobs
from vllm_gaudi.sampling.sampled import Sampled
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.head import Head, Pending
from vllm_gaudi.step.layout import SAMPLES, Samples
from vllm_gaudi.step.options import Needs, Options
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import GrammarMask, Hidden

LogitsAt = Callable[[Tensor, Tensor], Tensor]  # from hidden states and token indexes

_EVERY_GRAPH = Options(temperature=1.0, top_p=0.9, seed=0, presence_penalty=0.1)


def logits_of(compute_logits: Callable[[Tensor], Tensor]) -> LogitsAt:
    def logits_at(states: Tensor, token_indexes: Tensor) -> Tensor:
        return compute_logits(states.index_select(0, token_indexes)).float().contiguous()

    return logits_at


class Sampler(Head):
    """A greedy batch runs one graph. Each of `Needs` adds one for the whole batch, and may pick its tokens anew."""

    def __init__(
        self, logits_at: LogitsAt, constraints: Constraints, buckets: Buckets, config: SamplerConfig, compiler: Compiler
    ) -> None:
        super().__init__(config.vocabulary)
        self._logits_at = logits_at
        self._config = config
        self._decode_query_len = buckets.limits.decode_query_len
        self._device = compiler.device
        self._index_range = compiler.index_range
        self._options = OptionTable(buckets, config.vocabulary, config.seed, self._device)
        self._constraints = constraints
        self._prompt_logprobs = PromptLogprobs(logits_at, config, compiler)
        self.parts += [self._options, constraints, self._prompt_logprobs]
        self._grammar_bits = GrammarBits(buckets, config.vocabulary, self._device)
        self._filters = Filters(config.vocabulary, self._device)
        self._greedy = compiler.compile(self._pick_greedy)
        self._constrain = compiler.compile(self._pick_constrained)
        self._filter = compiler.compile(self._keep_candidates)
        self._draw = compiler.compile(self._pick_random)
        self._report = compiler.compile(self._write_report)

    def warmup_options(self, shape: Shape) -> Sequence[Options]:
        reporting = [
            replace(_EVERY_GRAPH, logprobs=best, prompt_logprobs=best) for best in self._config.logprob_buckets
        ]
        return [*reporting, *self._filters.warmup_options(shape.samples * self._decode_query_len, _EVERY_GRAPH)]

    def _sample(self, hidden: Hidden, grammar: GrammarMask | None, needs: Needs) -> tuple[Tensor, Report | None]:
        batch = hidden.batch
        sample_range = self._index_range(batch.shape.samples, "samples")
        tokens, raw, inputs = self._greedy(batch.buffer, sample_range, hidden.states)
        if not needs and grammar is None:
            return tokens, None

        samples = (batch.buffer, sample_range, self._options.on_device())
        grammar_bits = self._grammar_bits(grammar, batch)
        logits = raw
        if grammar is not None or Needs.CONSTRAIN in needs:
            tokens, logits = self._constrain(*samples, raw, inputs, grammar_bits)
        if Needs.FILTER in needs:
            logits = self._filter(*samples, logits, self._filters.for_batch(needs, len(logits)))
        if Needs.DRAW in needs:
            tokens, logits = self._draw(*samples, logits, tokens)
        if Needs.LOGPROBS not in needs:
            return tokens, None
        best = self._config.for_logprobs(max(request.options.best_logprobs for request in batch.sampling))
        report = self._report(*samples, logits if self._config.processed else raw, tokens, grammar_bits, best)
        return tokens, Report(self._device.download(report), len(batch.sampling) * self._decode_query_len, best)

    # What follows is traced.

    def _read(self, buffer: Tensor, sample_range: Tensor) -> Samples:
        """Gives a sample for each token to pick."""
        raise NotImplementedError

    def _inputs(self, rows: Tensor) -> Tensor:
        """Gives the token before each pick, unless that was part of a prompt."""
        raise NotImplementedError

    def _pick(self, rows: Tensor, tokens: Tensor) -> Tensor:
        return tokens.int()

    def _pick_greedy(self, buffer: Tensor, sample_range: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        token_indexes, rows, _ = self._read(buffer, sample_range)
        logits = self._logits_at(states, token_indexes)
        inputs = self._inputs(rows)
        return self._pick(rows, logits.argmax(-1)), logits, inputs

    def _pick_constrained(
        self, buffer: Tensor, sample_range: Tensor, table: Tensor, raw: Tensor, inputs: Tensor, grammar_bits: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, rows, positions = self._read(buffer, sample_range)
        off_grammar = self._grammar_bits.unpack(grammar_bits)
        logits = self._constraints.apply(raw, rows, positions, inputs, table.index_select(0, rows), off_grammar)
        return self._pick(rows, logits.argmax(-1)), logits

    def _keep_candidates(
        self, buffer: Tensor, sample_range: Tensor, table: Tensor, logits: Tensor, way: Filter
    ) -> Tensor:
        return keep_candidates(logits, table.index_select(0, self._read(buffer, sample_range).rows), way)

    def _pick_random(
        self, buffer: Tensor, sample_range: Tensor, table: Tensor, logits: Tensor, best_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, rows, positions = self._read(buffer, sample_range)
        tokens, logits = pick_random(logits, table.index_select(0, rows), positions, best_tokens)
        return self._pick(rows, tokens), logits

    def _write_report(
        self,
        buffer: Tensor,
        sample_range: Tensor,
        table: Tensor,
        logits: Tensor,
        tokens: Tensor,
        grammar_bits: Tensor,
        best: int,
    ) -> Tensor:
        options = table.index_select(0, self._read(buffer, sample_range).rows)
        if not self._config.processed:  # vLLM's raw logprobs, too, come after the grammar
            logits = torch.where(self._grammar_bits.unpack(grammar_bits), -torch.inf, logits)
        return write_report(logits, tokens, best, self._config.normalize, logprob_token_ids(options))


class PlainSampler(Sampler):
    """Picks one token for each request, which becomes its row's last token."""

    def __init__(
        self, logits_at: LogitsAt, last_tokens: LastTokens, buckets: Buckets, config: SamplerConfig, compiler: Compiler
    ) -> None:
        super().__init__(logits_at, Constraints(buckets, config, compiler), buckets, config, compiler)
        self._last_tokens = last_tokens

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None) -> Pending:
        batch = hidden.batch
        prompt_reports = self._prompt_logprobs(hidden)
        if not batch.sampling:
            return Pending(prefilling=batch.prefilling)
        tokens, report = self._sample(hidden, grammar, self._options.needs(batch.sampling_rows))
        download = None if report else self._device.download(tokens)
        return Sampled(batch.sampling, batch.prefilling, download, report, prompt_reports)

    def _read(self, buffer: Tensor, sample_range: Tensor) -> Samples:
        return SAMPLES.read(buffer, sample_range)  # the buffer's first section

    def _inputs(self, rows: Tensor) -> Tensor:
        return self._last_tokens.read(rows)

    def _pick(self, rows: Tensor, tokens: Tensor) -> Tensor:
        tokens = tokens.int()
        self._last_tokens.write(rows, tokens)
        return tokens
