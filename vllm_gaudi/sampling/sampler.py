"""Hidden states to tokens, on the device."""

from collections.abc import Callable

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.device.base import Download
from vllm_gaudi.ops.sampling import candidates, draw
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.constraints import Constraints
from vllm_gaudi.sampling.grammar import GrammarBits
from vllm_gaudi.sampling.logprobs import write_report
from vllm_gaudi.sampling.options import Column, OptionTable, column, logprob_token_ids, noise_keys
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.layout import SAMPLES
from vllm_gaudi.step.options import Needs
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.types import GrammarMask, Hidden, Report


class Sampler:
    """A greedy batch runs one graph. Each of `Needs` adds one for the whole batch, and may pick its tokens anew."""

    def __init__(
        self,
        logits_at: Callable[[Tensor, Tensor], Tensor],
        last_tokens: LastTokens,
        buckets: Buckets,
        config: SamplerConfig,
        compiler: Compiler,
    ) -> None:
        self._logits_at = logits_at
        self._last_tokens = last_tokens
        self._config = config
        self._device = compiler.device
        self._index_range = compiler.index_range
        self.options = OptionTable(buckets, config.vocabulary, config.seed, self._device)
        self.constraints = Constraints(buckets, config.vocabulary, compiler)
        self._grammar_bits = GrammarBits(buckets, config.vocabulary, self._device)
        self._greedy = compiler.compile(self._pick_greedy)
        self._constrain = compiler.compile(self._pick_constrained)
        self._filter = compiler.compile(self._keep_candidates)
        self._draw = compiler.compile(self._pick_random)
        self._report = compiler.compile(self._write_report)

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None) -> Download | Report:
        """Starts the copy to the host of the tokens, or of their logprob report."""
        batch = hidden.batch
        sample_range = self._index_range(batch.shape.samples, "samples")
        tokens, raw, last_tokens = self._greedy(batch.buffer, sample_range, hidden.states)
        needs = self.options.needs(batch.sampling_rows)
        if not needs and grammar is None:
            return self._device.download(tokens)

        samples = (batch.buffer, sample_range, self.options.on_device())
        grammar_bits = self._grammar_bits(grammar, batch.sampling, batch.shape.samples)
        logits = raw
        if grammar is not None or Needs.CONSTRAIN in needs:
            tokens, logits = self._constrain(*samples, raw, last_tokens, grammar_bits)
        if Needs.FILTER in needs:
            logits = self._filter(*samples, logits)
        if Needs.DRAW in needs:
            tokens, logits = self._draw(*samples, logits, tokens)
        if Needs.LOGPROBS not in needs:
            return self._device.download(tokens)
        best = self._config.for_logprobs(max(request.options.best_logprobs for request in batch.sampling))
        report = self._report(*samples, logits if self._config.processed else raw, tokens, grammar_bits, best)
        return Report(self._device.download(report), len(batch.sampling), best)

    # What follows is traced. The samples are the buffer's first section.

    def _pick(self, rows: Tensor, tokens: Tensor) -> Tensor:
        tokens = tokens.int()
        self._last_tokens.write(rows, tokens)
        return tokens

    def _pick_greedy(self, buffer: Tensor, sample_range: Tensor, states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        token_indexes, rows, _ = SAMPLES.read(buffer, sample_range)
        logits = self._logits_at(states, token_indexes)
        last_tokens = self._last_tokens.read(rows)
        return self._pick(rows, logits.argmax(-1)), logits, last_tokens

    def _pick_constrained(
        self,
        buffer: Tensor,
        sample_range: Tensor,
        table: Tensor,
        raw: Tensor,
        last_tokens: Tensor,
        grammar_bits: Tensor,
    ) -> tuple[Tensor, Tensor]:
        _, rows, positions = SAMPLES.read(buffer, sample_range)
        off_grammar = self._grammar_bits.unpack(grammar_bits)
        logits = self.constraints.apply(raw, rows, positions, last_tokens, table.index_select(0, rows), off_grammar)
        return self._pick(rows, logits.argmax(-1)), logits

    def _keep_candidates(self, buffer: Tensor, sample_range: Tensor, table: Tensor, logits: Tensor) -> Tensor:
        options = table.index_select(0, SAMPLES.read(buffer, sample_range).rows)
        kept = candidates(
            logits,
            temperature=column(options, Column.TEMPERATURE),
            min_p=column(options, Column.MIN_P),
            top_k=column(options, Column.TOP_K),
            top_p=column(options, Column.TOP_P),
        )
        return torch.where(kept, logits, -torch.inf)

    def _pick_random(
        self, buffer: Tensor, sample_range: Tensor, table: Tensor, logits: Tensor, best_tokens: Tensor
    ) -> tuple[Tensor, Tensor]:
        _, rows, positions = SAMPLES.read(buffer, sample_range)
        options = table.index_select(0, rows)
        logits = logits / column(options, Column.TEMPERATURE)
        drawn, is_sound = draw(logits, noise_keys(options), positions)
        tokens = torch.where((column(options, Column.DRAWS) > 0) & is_sound, drawn, best_tokens[:, None])
        return self._pick(rows, tokens.flatten()), logits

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
        options = table.index_select(0, SAMPLES.read(buffer, sample_range).rows)
        if not self._config.processed:  # vLLM's raw logprobs, too, come after the grammar
            logits = torch.where(self._grammar_bits.unpack(grammar_bits), -torch.inf, logits)
        return write_report(logits, tokens, best, self._config.normalize, logprob_token_ids(options))
