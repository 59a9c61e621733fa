"""Composes the four stages."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.runner.callback import callback
from vllm_gaudi.runner.forward import Forward
from vllm_gaudi.runner.monitor import Monitor
from vllm_gaudi.runner.prepare import Prepare
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.runner.sample import Sample
from vllm_gaudi.runner.tokens import TokenSource
from vllm_gaudi.step.context import ModelScope
from vllm_gaudi.step.head import Head
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import GrammarMask, Hidden, StepPlan, StepResult


class Runner:
    def __init__(
        self,
        model: CompiledModel,
        cache: Cache,
        tokens: TokenSource,
        head: Head,
        parts: Sequence[Part],
        compiler: Compiler,
        model_scope: ModelScope = nullcontext,
    ) -> None:
        self.cache = cache
        self.buckets = cache.buckets
        self.head = head
        self.parts = [*cache.parts, head, *head.parts, *parts]
        self.compiler = compiler
        self.device = compiler.device
        self.model_scope = model_scope
        self.monitor = Monitor(self.device.compiles_per_shape)

        self.rows = Rows(self.buckets.limits.max_rows, self.parts)
        self.prepare = Prepare(self.rows, cache, tokens, self.parts)
        self.forward = Forward(model, model_scope, cache.layout, tokens.on_device, self.parts, compiler)
        self.sample = Sample(head, self.parts, self.device)
        self._unsampled: Hidden | None = None

    @property
    def has_known_sizes(self) -> bool:
        """Says whether a warm-up can compile all that any request needs."""
        return all(part.has_known_sizes for part in self.parts)

    @torch.inference_mode()
    def execute_model(self, plan: StepPlan, warm_up_shape: Shape | None = None) -> bool:
        """Launches the model, and says whether anything ran. If so, `sample_tokens` must follow.

        Sampling is a call of its own, because a grammar's mask is ready only later.
        """
        assert self._unsampled is None, "the step before has not been sampled"
        batch = self.monitor.timed("prepare", self.prepare, plan, warm_up_shape)
        if batch is not None:
            self._unsampled = self.monitor.timed("forward", self.forward, batch)
        return batch is not None

    @torch.inference_mode()
    def sample_tokens(self, grammar: GrammarMask | None = None) -> Callable[[], StepResult]:
        """Launches the head. Calling the result waits for the tokens; to delay, launch the next step first."""
        hidden = self._unsampled
        assert hidden is not None, "execute_model has launched no step"
        self._unsampled = None
        pending, wait_for_step = self.monitor.timed("sample", self.sample, hidden, grammar)
        self.monitor.ran(hidden.batch.shape, hidden.batch.num_tokens, hidden.batch.launches)
        return partial(self.monitor.timed, "callback", callback(pending, wait_for_step))
