"""Defines a smaller language model as the drafter."""

from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speculation.model_drafter import ModelDrafter
from vllm_gaudi.features.speculation.progress import Progress
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.sampling.sampler import logits_of
from vllm_gaudi.step.context import ModelScope, running
from vllm_gaudi.step.layout import TOKENS
from vllm_gaudi.step.types import Hidden


class DraftModel(ModelDrafter):
    def __init__(
        self, progress: Progress, max_length: int, model: CompiledModel, model_scope: ModelScope, compiler: Compiler
    ) -> None:
        super().__init__(progress, max_length, logits_of(model.module.compute_logits), compiler)
        self.model = model
        self._model_scope = model_scope
        self._located_count = 2 + len(progress.layout.drafting_types)
        self._embed_step = compiler.compile(self._embed_tokens)
        self._embed_pass = compiler.compile(self._embed_newest)

    def follow(self, hidden: Hidden) -> Tensor:
        step = hidden.step
        assert step is not None
        positions, embeddings, zeros, *layer_inputs = self._embed_step(step.buffer, step.token_range)
        with running(step.with_zeros(zeros)), self._model_scope():
            return self.model.run(positions, embeddings, layer_inputs)[0]

    def _run_pass(self, hidden: Hidden, row_range: Tensor) -> Tensor:
        results = self._embed_pass(hidden.batch.buffer, row_range)
        located = results[: self._located_count]
        positions, embeddings, zeros, *layer_inputs = results[self._located_count :]
        with running(self._pass_context(hidden.batch, row_range, located, [zeros])), self._model_scope():
            return self.model.run(positions, embeddings, layer_inputs)[0]

    # What follows is traced.

    def _embed_tokens(self, buffer: Tensor, token_range: Tensor) -> tuple[Tensor, ...]:
        tokens = TOKENS.read(buffer, token_range + self.progress.layout.tokens_offset)
        return self._known_positions(tokens.positions.long()), *self.model.embed(tokens.ids.long(), {})

    def _embed_newest(self, buffer: Tensor, row_range: Tensor) -> tuple[Tensor, ...]:
        ids, located = self._locate(buffer, row_range)
        return *located, self._known_positions(located[0]), *self.model.embed(ids, {})

    def _places(self, buffer: Tensor, row_range: Tensor) -> Tensor:
        return row_range
