"""Composes the four stages."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from vllm_gaudi.model.regions import Decoder
from vllm_gaudi.runner.callback import callback
from vllm_gaudi.runner.forward import Forward
from vllm_gaudi.runner.monitor import Monitor
from vllm_gaudi.runner.prepare import Prepare
from vllm_gaudi.sampling.sampler import Sample, SamplerConfig
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.layout import Shape
from vllm_gaudi.step.types import GrammarMask, Hidden, StepPlan, StepResult


class Runner:
    def __init__(self, decoder: Decoder, buckets: Buckets, sampler: SamplerConfig) -> None:
        self.decoder, self.buckets, self.compiler = decoder, buckets, decoder.compiler
        device = self.compiler.device
        feed = device.upload(np.zeros(buckets.limits.max_rows + 1, np.int32))  # the last row takes padding's tokens
        self.prepare = Prepare(buckets, device)
        self.forward = Forward(decoder, self.compiler, feed, buckets.rows[-1])
        self.sample = Sample(decoder.model.compute_logits, sampler, self.compiler, feed)
        self.monitor = Monitor(device.compiles_per_shape)
        self.pending: Hidden | None = None

    @torch.inference_mode()
    def execute_model(self, plan: StepPlan, shape: Shape | None = None) -> None:
        """Launches the model. Sampling is a call of its own, because a grammar's mask is ready only later."""
        batch = self.monitor.timed("prepare", self.prepare, plan, shape)
        self.pending = None if batch is None else self.monitor.timed("forward", self.forward, batch)

    @torch.inference_mode()
    def sample_tokens(self, grammar: GrammarMask | None = None) -> Callable[[], StepResult]:
        """Launches the sampler. Calling the result waits for the tokens; to delay, launch the next step first."""
        hidden, self.pending = self.pending, None
        if hidden is None:
            raise RuntimeError("sample_tokens needs a step that execute_model has launched")
        sampled = self.monitor.timed("sample", self.sample, hidden, grammar)
        self.monitor.ran(hidden.batch.shape, hidden.batch.real_tokens)
        return partial(self.monitor.timed, "callback", callback(sampled))
