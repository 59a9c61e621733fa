"""Stage 3: pick tokens on the device. It starts their copy to the host and does not wait for it."""

from collections.abc import Callable

from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.prompt_logprobs import PromptLogprobs
from vllm_gaudi.sampling.sampler import Sampler
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.types import GrammarMask, Hidden, Sampled


class Sample:
    def __init__(
        self,
        compute_logits: Callable[[Tensor], Tensor],
        last_tokens: LastTokens,
        buckets: Buckets,
        config: SamplerConfig,
        compiler: Compiler,
    ) -> None:
        def logits_at(states: Tensor, token_indexes: Tensor) -> Tensor:
            return compute_logits(states.index_select(0, token_indexes)).float().contiguous()

        self.config = config
        self._sampler = Sampler(logits_at, last_tokens, buckets, config, compiler)
        self._prompt_logprobs = PromptLogprobs(logits_at, config, compiler)
        self.parts: list[Part] = [self._sampler.options, self._sampler.constraints, self._prompt_logprobs]

    def __call__(self, hidden: Hidden, grammar: GrammarMask | None = None) -> Sampled:
        batch = hidden.batch
        prompt_reports = self._prompt_logprobs(hidden)
        tokens = self._sampler(hidden, grammar) if batch.sampling else None
        return Sampled(batch.sampling, batch.prefilling, tokens, prompt_reports)
