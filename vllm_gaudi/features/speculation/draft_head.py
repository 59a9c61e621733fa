"""EAGLE and MTP draft with a small head that reads the target's state at each position, and the next token.

It has a layer or two, so each of its runs is one graph. Its passes go on from its own hidden states.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler, share
from vllm_gaudi.features.speculation.model_drafter import ModelDrafter
from vllm_gaudi.features.speculation.progress import Progress
from vllm_gaudi.sampling.sampler import logits_of
from vllm_gaudi.step.context import ModelScope, current_step, running
from vllm_gaudi.step.layout import DRAFT_SAMPLES, TOKENS, Column, Section, Tokens
from vllm_gaudi.step.part import StepWriter
from vllm_gaudi.step.types import Hidden


class NextIds(NamedTuple):
    """Holds the token after each one of the step."""

    ids: Column  # ~row stands for one that this step picks
    picks: Column  # and then which of that row's picks it is


NEXT_IDS = Section(NextIds)


class DraftHead(ModelDrafter):
    sections = (NEXT_IDS,)
    lag = 1

    def __init__(
        self,
        progress: Progress,
        max_length: int,
        head: Any,
        states: tuple[int, torch.dtype],
        model_scope: ModelScope,
        compiler: Compiler,
    ) -> None:
        """`head` has vLLM's `forward` and `compute_logits`. `states` are the size and type of its hidden states."""
        super().__init__(progress, max_length, logits_of(head.compute_logits), compiler)
        buckets = progress.layout.buckets
        self._head = head
        self._model_scope = model_scope
        self._spare_row = buckets.spare_row
        self._spare_token = buckets.most_tokens
        size, dtype = states
        shape = (buckets.most_tokens + 1, size)
        self._states = torch.zeros(shape, dtype=dtype, device=compiler.device.type)  # for logits
        self._carried = torch.zeros_like(self._states)  # for the next pass
        share(self._states)
        self._follow = compiler.compile(self._run_on_step, current_step)
        self._find = compiler.compile(self._find_newest)
        self._pass = compiler.compile(self._run_on_newest, current_step)

    def write(self, step: StepWriter) -> None:
        tokens = Tokens(*step.records[TOKENS])
        next_ids = np.array(tokens.ids)  # a decoding request's are its row already
        picks = np.where(next_ids < 0, tokens.positions, 0)
        for run in step.prompt_runs:
            known = step.requests[run.row].token_ids[run.start + 1 : run.end + 1]
            own = next_ids[run.first_token : run.first_token + run.length]
            own[-1] = ~run.row
            own[: len(known)] = known
        step.records[NEXT_IDS] = NextIds(next_ids, picks)

    def follow(self, hidden: Hidden) -> Tensor:
        assert hidden.step is not None
        with running(hidden.step), self._model_scope():
            self._follow(hidden.states, hidden.inner_states)
        return self._states

    def _run_pass(self, hidden: Hidden, row_range: Tensor) -> Tensor:
        ids, places, *located = self._find(hidden.batch.buffer, row_range)
        with running(self._pass_context(hidden.batch, row_range, tuple(located), [])), self._model_scope():
            self._pass(ids, places)
        return self._states

    # What follows is traced.

    def _run_on_step(self, target_states: Tensor, inner_states: tuple[Tensor, ...]) -> None:
        step = current_step()
        if inner_states:
            states = self._head.combine_hidden_states(torch.cat(inner_states, dim=-1))
        else:
            states = target_states.index_select(0, step.token_range)
        self._run(self._next_ids(step.buffer, step.token_range), states, step.token_range)

    def _next_ids(self, buffer: Tensor, token_range: Tensor) -> Tensor:
        ids, picks = self.progress.layout.read_by_token(NEXT_IDS, buffer, token_range)
        picked = self.progress.read((~ids).clamp(min=0)).picked
        return torch.where(ids < 0, picked.gather(1, picks.long()[:, None])[:, 0], ids)

    def _find_newest(self, buffer: Tensor, row_range: Tensor) -> tuple[Tensor, ...]:
        ids, located = self._locate(buffer, row_range)
        return ids, self._places(buffer, row_range), *located

    def _run_on_newest(self, ids: Tensor, places: Tensor) -> None:
        self._run(ids, self._carried.index_select(0, places), places)

    def _run(self, ids: Tensor, states: Tensor, places: Tensor) -> None:
        positions = self._known_positions(current_step().positions)
        result = self._head.forward(input_ids=ids.long(), positions=positions, hidden_states=states)
        for_logits, carried = result if isinstance(result, tuple) else (result, result)
        self._states.index_copy_(0, places, for_logits)
        self._carried.index_copy_(0, places, carried)

    def _places(self, buffer: Tensor, row_range: Tensor) -> Tensor:
        """Gives the places of the tokens after which each row's last one was picked. Each pass overwrites them."""
        first_tokens, rows, _ = DRAFT_SAMPLES.read(buffer, row_range)
        places = first_tokens + self.progress.read(rows).accepted[:, 0]
        return torch.where(rows < self._spare_row, places, self._spare_token).long()
