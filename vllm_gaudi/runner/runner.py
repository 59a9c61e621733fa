"""Composes the four stages."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

import torch

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.images.placing import ImagePlacer
from vllm_gaudi.lora.slots import AdapterSlots
from vllm_gaudi.model.regions import CompiledModel
from vllm_gaudi.pooling.config import PoolingConfig
from vllm_gaudi.pooling.pooler import Pooler
from vllm_gaudi.runner.callback import callback
from vllm_gaudi.runner.forward import Forward
from vllm_gaudi.runner.link import Link
from vllm_gaudi.runner.monitor import Monitor
from vllm_gaudi.runner.prepare import Prepare
from vllm_gaudi.runner.rows import Rows
from vllm_gaudi.runner.sample import Sample, SampleElsewhere
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.speculation.drafter import Drafter
from vllm_gaudi.speculation.verifier import Verifier
from vllm_gaudi.step.context import ModelScope
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import GrammarMask, Hidden, Pooled, Sampled, StepPlan, StepResult


class Runner:
    def __init__(
        self,
        model: CompiledModel,
        cache: Cache,
        head: SamplerConfig | PoolingConfig,
        compiler: Compiler,
        model_scope: ModelScope = nullcontext,
        drafter: Drafter | None = None,
        adapters: AdapterSlots | None = None,
        images: ImagePlacer | None = None,
        link: Link | None = None,
    ) -> None:
        self.cache = cache
        self.buckets = cache.buckets
        self.compiler = compiler
        self.device = compiler.device
        self.model_scope = model_scope
        self.images = images.pool if images else None
        self.monitor = Monitor(self.device.compiles_per_shape)

        feeds = drafter or LastTokens(self.buckets, self.device)
        progress = feeds.progress if isinstance(feeds, Drafter) else feeds
        self.forward = Forward(
            model, model_scope, cache.layout, progress, compiler, adapters is not None, self.images, link
        )
        self.sample: Sample | Pooler | SampleElsewhere
        if isinstance(head, PoolingConfig):
            self.sample = Pooler(head, self.buckets, compiler)
        elif link and not link.is_last:
            self.sample = SampleElsewhere(head)
        else:
            self.sample = Sample(model.module.compute_logits, feeds, self.buckets, head, compiler)
        parts: list[Part] = [*cache.block_tables, *self.sample.parts]
        parts += [part for part in (adapters, images) if part]
        self.rows = Rows(self.buckets.limits.max_rows, parts)
        self.prepare = Prepare(self.rows, cache, adapters, images)
        self.link = link
        self._progress = progress
        self._unsampled: Hidden | None = None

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
        """Launches the sampler. Calling the result waits for the tokens; to delay, launch the next step first."""
        hidden = self._unsampled
        assert hidden is not None, "execute_model has launched no step"
        self._unsampled = None
        sample: Callable[..., Sampled | Pooled] = self.sample
        sampled = self.monitor.timed("sample", sample, hidden, grammar)
        if self.link:
            assert isinstance(self._progress, LastTokens), "a pipeline has no drafts"
            self.link.return_tokens(hidden.batch, self._progress)
        self.monitor.ran(hidden.batch.shape, hidden.batch.num_tokens, hidden.batch.encodings)
        ended = None if sampled.requests else self.device.mark()  # the copy of a request's result has its own
        return partial(self.monitor.timed, "callback", callback(sampled, ended))

    def drafts(self) -> dict[str, list[int]]:
        """Those that each request's next sample will verify. This waits for the last step that was sampled."""
        sampler = self.sample.sampler if isinstance(self.sample, Sample) else None
        assert isinstance(sampler, Verifier), "speculation is off"
        return {self.rows.requests[row].id: drafts for row, drafts in sampler.latest_drafts.by_row().items()}
