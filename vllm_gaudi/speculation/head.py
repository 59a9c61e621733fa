"""EAGLE and MTP: a small head that reads the target's hidden state at each position, and the token after it.

It has a layer or two, so each of its runs is one graph. Its passes go on from its own hidden states.
"""

from typing import Any

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.sampler import logits_of
from vllm_gaudi.speculation.model_drafter import ModelDrafter
from vllm_gaudi.speculation.progress import Progress
from vllm_gaudi.step.context import ModelScope, current_step, running
from vllm_gaudi.step.layout import TOKEN_EXTRAS, TRIALS, offset_after
from vllm_gaudi.step.types import Hidden


class DraftHead(ModelDrafter):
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
        self._states = torch.zeros(
            buckets.most_tokens + 1, size, dtype=dtype, device=compiler.device.type
        )  # for logits
        self._carried = torch.zeros_like(self._states)  # for the next pass
        self._follow = compiler.compile(self._run_on_step, current_step)
        self._find = compiler.compile(self._find_newest)
        self._pass = compiler.compile(self._run_on_newest, current_step)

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
        """A negative one, ~row, stands for what that row has just picked there."""
        records = token_range + offset_after(token_range + self.progress.layout.tokens_offset)
        extras = TOKEN_EXTRAS.read(buffer, records)
        picked = self.progress.read((~extras.next_ids).clamp(min=0)).picked
        return torch.where(extras.next_ids < 0, picked.gather(1, extras.picks.long()[:, None])[:, 0], extras.next_ids)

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
        """Those of the token after which the row's last one was picked. Each pass overwrites them."""
        first_tokens, rows, _ = TRIALS.read(buffer, row_range)
        places = first_tokens + self.progress.read(rows).accepted[:, 0]
        return torch.where(rows < self._spare_row, places, self._spare_token).long()
