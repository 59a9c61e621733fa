"""Builds a drafter from `--speculative-config`."""

from dataclasses import replace

from vllm.config import VllmConfig

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.features.speculation.draft_head import DraftHead
from vllm_gaudi.features.speculation.draft_model import DraftModel
from vllm_gaudi.features.speculation.drafter import Drafter
from vllm_gaudi.features.speculation.ngram import NgramDrafter
from vllm_gaudi.features.speculation.progress import Progress
from vllm_gaudi.features.speculation.tokens import DraftTokens
from vllm_gaudi.features.speculation.verifier import Verifier
from vllm_gaudi.model.regions import compile_regions
from vllm_gaudi.plugin.compat.settled import dtype_of, present
from vllm_gaudi.plugin.features.feature import Assembly, Feature, OtherStack, Setup
from vllm_gaudi.plugin.features.sampler_config import sampler_config
from vllm_gaudi.plugin.platform.speculation import MODELS, NGRAMS
from vllm_gaudi.step.buckets import Limits


class Speculation(Feature):
    verifier: Verifier

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.speculative_config is not None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._asked = present(setup.config.speculative_config)

    def widen(self, limits: Limits) -> Limits:
        """Drafts that are not scheduled are padding, so every row has room for all of its own."""
        drafts = self.setup.config.num_speculative_tokens
        return replace(
            limits,
            max_tokens=limits.max_tokens + limits.max_rows * drafts,
            drafts=drafts,
            drafts_by_model=self._asked.method in MODELS,
        )

    def build(self, assembly: Assembly) -> None:
        tokens = assembly.tokens = DraftTokens(assembly.cache)
        drafter = self._build_drafter(tokens.on_device)
        if isinstance(drafter, DraftModel):
            assembly.other_stacks.append(OtherStack(drafter.model.first_layers, drafter.follow))
        logits_at = assembly.logits_at()
        self.verifier = Verifier(logits_at, drafter, sampler_config(self.setup.config), self.setup.compiler)
        assembly.head = self.verifier

    def _build_drafter(self, progress: Progress) -> Drafter:
        config = self.setup.config
        compiler = self.setup.compiler
        model = self.setup.draft_model
        asked = self._asked
        buckets = progress.layout.buckets
        max_length = min(asked.max_model_len or asked.draft_model_config.max_model_len, buckets.limits.max_length)
        if asked.method in NGRAMS:
            shortest = present(asked.prompt_lookup_min)
            longest = present(asked.prompt_lookup_max)
            return NgramDrafter(progress, max_length, shortest, longest, compiler)
        assert model is not None
        if asked.method == "draft_model":
            compiled = compile_regions(model, compiler, attention_layers, buckets.most_tokens)
            return DraftModel(progress, max_length, compiled, self.setup.model_scope, compiler)
        states = (asked.draft_model_config.get_hidden_size(), dtype_of(config.model_config))
        return DraftHead(progress, max_length, model, states, self.setup.model_scope, compiler)
