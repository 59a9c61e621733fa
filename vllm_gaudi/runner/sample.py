"""Stage 3: pick tokens on the device. It starts their copy to the host and does not wait for it."""

from collections.abc import Callable

from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.prompt_logprobs import PromptLogprobs
from vllm_gaudi.sampling.sampler import PlainSampler, Sampler, logits_of
from vllm_gaudi.speculation.drafter import Drafter
from vllm_gaudi.speculation.verifier import Verifier
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.types import GrammarMask, Hidden, Sampled


class Sample:
    def __init__(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        feeds: LastTokens | Drafter,
        buckets: Buckets,
        config: SamplerConfig,
        compiler: Compiler,
    ) -> None:
        """`feeds` is what gives the next step its tokens."""
        logits_at = logits_of(compute_logits)
        self.config = config
        self.sampler: Sampler
        if isinstance(feeds, Drafter):
            self.sampler = Verifier(logits_at, feeds, config, compiler)
        else:
            self.sampler = PlainSampler(logits_at, feeds, buckets, config, compiler)
        self._prompt_logprobs = PromptLogprobs(logits_at, config, compiler)
        self.parts: list[Part] = [*self.sampler.parts, self._prompt_logprobs]

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None = None) -> Sampled:
        batch = hidden.batch
        prompt_reports = self._prompt_logprobs(hidden)
        return Sampled(batch.sampling, batch.prefilling, self.sampler(hidden, grammar), prompt_reports)


class SampleElsewhere:
    """On each stage of a pipeline but the last."""

    def __init__(self, config: SamplerConfig) -> None:
        self.config = config
        self.parts: list[Part] = []

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None = None) -> Sampled:
        return Sampled((), ())
