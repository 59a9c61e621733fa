"""Defines what drafters that are models have in common. Their layers are in the target's cache, on its block table.

Such a model first runs on the step's own tokens, to fill its cache. Then come its passes, of one token for each request
that was sampled. It draws with the target's noise, so where the two agree on the odds, they agree on the token.
"""

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speculation.drafter import Drafter
from vllm_gaudi.features.speculation.progress import Progress, Record
from vllm_gaudi.sampling.filters import Filter, Filters, keep_candidates
from vllm_gaudi.sampling.options import OptionTable, pick_random
from vllm_gaudi.sampling.sampler import LogitsAt
from vllm_gaudi.step.context import StepContext
from vllm_gaudi.step.layout import DRAFT_SAMPLES
from vllm_gaudi.step.options import Needs
from vllm_gaudi.step.types import Batch, Hidden


class ModelDrafter(Drafter):
    lag = 0  # by which a token's position in this model is behind its real one

    def __init__(self, progress: Progress, max_length: int, logits_at: LogitsAt, compiler: Compiler) -> None:
        super().__init__(progress, max_length)
        self._logits_at = logits_at
        self._device = compiler.device
        self._index_range = compiler.index_range
        self._pick = compiler.compile(self._pick_draft)

    def __call__(self, hidden: Hidden, options: OptionTable) -> None:
        batch = hidden.batch
        states = self.follow(hidden)
        if not batch.shape.drafting:
            return
        row_range = self._index_range(batch.shape.drafting[0], "tokens")
        needs = options.needs(batch.sampling_rows)
        table = options.on_device() if Needs.DRAW in needs else None
        way = None
        if Needs.FILTER in needs:
            way = Filters(options.vocabulary, self._device).for_batch(needs, len(row_range))
        for index in range(self.progress.decode_query_len - 1):
            if index >= self.lag:  # one that lags has read the last token already
                states = self._run_pass(hidden, row_range)
            self._pick(batch.buffer, row_range, states, table, way)

    def follow(self, hidden: Hidden) -> Tensor:
        """Runs on the step's tokens. Gives the final states, in a tensor of fixed size."""
        raise NotImplementedError

    def _run_pass(self, hidden: Hidden, row_range: Tensor) -> Tensor:
        """Does as `follow` for each row's newest draft, or its last token if it has none yet."""
        raise NotImplementedError

    def _pass_context(
        self, batch: Batch, row_range: Tensor, located: tuple[Tensor, ...], zeros: list[Tensor]
    ) -> StepContext:
        """`located` comes from `_locate`."""
        block_lists = batch.shape.drafting[1:]
        positions, slot_mapping, *record_offsets = located
        return StepContext(
            buffer=batch.buffer,
            token_range=row_range,
            positions=positions,
            slot_mapping=slot_mapping,
            record_offsets=tuple(record_offsets),
            block_ranges=tuple(
                self._index_range(size, f"blocks {attention_type}") for attention_type, size in enumerate(block_lists)
            ),
            shape=batch.shape.of_drafting_pass(),
            host_attention=batch.drafting_attention,
            unused_zeros=zeros,
            real_tokens=batch.unless_warming_up(len(batch.sampling)),
        )

    # What follows is traced.

    def _locate(self, buffer: Tensor, row_range: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Gives a pass's ids; and its positions, slots and record offsets."""
        own = self.progress.read(DRAFT_SAMPLES.read(buffer, row_range).rows)
        ids = own.inputs.gather(1, own.drafted.long())
        positions = (own.position + own.drafted - self.lag).clamp(0, self.progress.last_position)
        slots = self.progress.slots(buffer, row_range, positions)
        record_offsets = self.progress.layout.read_drafting_offsets(buffer)
        return ids.flatten().long(), (positions.flatten().long(), slots.flatten().long(), *record_offsets)

    def _known_positions(self, positions: Tensor) -> Tensor:
        """The model's tables may end before the target's do."""
        return positions.clamp(max=self.max_length - 1)

    def _places(self, buffer: Tensor, row_range: Tensor) -> Tensor:
        """Says where among the final states each row's are."""
        raise NotImplementedError

    def _pick_draft(
        self, buffer: Tensor, row_range: Tensor, states: Tensor, table: Tensor | None, way: Filter | None
    ) -> None:
        rows = DRAFT_SAMPLES.read(buffer, row_range).rows
        own = self.progress.read(rows)
        logits = self._logits_at(states, self._places(buffer, row_range))
        tokens = logits.argmax(-1)
        if table is not None:
            options = table.index_select(0, rows)
            logits = keep_candidates(logits, options, way) if way else logits
            tokens, _ = pick_random(logits, options, (own.position + own.drafted).flatten(), tokens)
        self.progress.write(rows, self._with_draft(own, tokens))

    def _with_draft(self, own: Record, tokens: Tensor) -> Record:
        drafted = (own.drafted + 1).clamp(
            max=self.progress.decode_query_len - 1
        )  # the spare row is not reset in every step
        is_newest = torch.arange(self.progress.decode_query_len, device=tokens.device) == drafted
        return own._replace(drafted=drafted, inputs=torch.where(is_newest, tokens[:, None], own.inputs))
