"""Runs a model through the paths where static-shape runners go wrong."""

from collections.abc import Iterator, Sequence
from typing import Any

from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.outputs import RequestOutput
from vllm.v1.metrics.reader import Counter

from vllm_gaudi.cli.check.engine import OUTPUT_TOKENS, EngineCheck, Job
from vllm_gaudi.cli.check.media import media_prompts
from vllm_gaudi.cli.check.reference import Reference
from vllm_gaudi.cli.check.reference_model import load_reference_model
from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.platform.images import takes_media

_NAMES = {"image": "images", "video": "video", "audio": "audio"}


class ServingCheck(EngineCheck):
    reserved_tokens = OUTPUT_TOKENS

    def load_reference(self) -> None:
        reference, fp8_inputs = load_reference_model(self.config)
        self.reference = Reference(reference, self._tolerance(fp8_inputs))

    def scenarios(self) -> Iterator[Result]:
        greedy = self._params()
        block = self.config.cache_config.block_size
        yield self._judge("mixed batch", [(self._prompt(length), greedy) for length in (1, 9, block, block + 1)])

        budget = self.config.scheduler_config.max_num_batched_tokens
        if budget < self.longest:
            yield self._judge("chunked prefill", [(self._prompt(n), greedy) for n in (5, budget + budget // 2)])
        else:
            yield Result("chunked prefill", "skip", "no prompt is longer than --max-num-batched-tokens")

        page = 4 * block  # where layers differ in width, a hit is of several blocks
        shared = [(self._prompt(page + 7), greedy)]
        self._generate(shared)
        outputs = self._generate(shared)
        if outputs[0].num_cached_tokens:
            yield self._judge("prefix hits", shared, outputs)
        else:
            expected = self.config.cache_config.enable_prefix_caching and page < self.longest
            yield Result("prefix hits", "FAIL" if expected else "skip", "a repeated prompt was not found in the cache")

        yield self._check_preemption()

        speculates = self.config.speculative_config is not None  # vLLM then refuses a bias
        options: list[dict[str, Any]] = [
            {"temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1},
            {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.2},
            {"allowed_token_ids": [11, 12]} if speculates else {"logit_bias": {11: 12.0, 12: 11.0}},
            {"logprobs": self._fewest_logprobs},
        ]
        yield self._judge("sampling options", [(self._prompt(20), self._params(**each)) for each in options])
        model = self.config.model_config
        allowed = MULTIMODAL_REGISTRY.get_processing_info(model).allowed_mm_limits if takes_media(model) else {}
        yield from (self._check_media(modality) for modality in _NAMES if allowed.get(modality))
        if model.enable_prompt_embeds:
            yield self._check_prompt_embeddings()

    @property
    def _fewest_logprobs(self) -> int:
        return min(1, abs(self.config.model_config.max_logprobs))

    def _check_media(self, modality: str) -> Result:
        name = _NAMES[modality]
        prompts = list(media_prompts(self.config.model_config, modality))
        params = self._params(logprobs=self._fewest_logprobs)
        needed = max(inputs["input_ids"].shape[1] for _, inputs in prompts) + OUTPUT_TOKENS
        if needed > self.config.model_config.max_model_len:
            return Result(name, "skip", f"this needs a --max-model-len of {needed}")
        outputs = self._generate([(prompt, params) for prompt, _ in prompts])
        for (_, inputs), output in zip(prompts, outputs, strict=True):
            tokens = inputs["input_ids"][0].tolist()
            if output.prompt_token_ids != tokens:
                return Result(name, "skip", f"vLLM and transformers make different prompts of the same {modality}")
            if difference := self.reference.first_difference(tokens, params, output.outputs[0], inputs):
                return Result(name, "FAIL", f"after the {modality}, {difference}")
        return Result(name, "ok", f"{len(prompts) * OUTPUT_TOKENS} tokens agree with transformers")

    def _check_prompt_embeddings(self) -> Result:
        """The engine gets the reference's embeddings of the prompts, and not their tokens."""
        jobs = [(self._prompt(length), self._params(logprobs=self._fewest_logprobs)) for length in (9, 300)]
        outputs = self._generate([({"prompt_embeds": self.reference.embed(prompt)}, params) for prompt, params in jobs])
        return self._judge("prompt embeddings", jobs, outputs)

    def _check_preemption(self) -> Result:
        """The choice is among a few tokens, so one that has lost its penalty is soon picked again."""
        params = self._params(allowed_token_ids=list(range(40, 56)), frequency_penalty=2.0, presence_penalty=2.0)
        jobs = [(self._prompt(length), params) for length in (6, 40)]
        before = self._count_preemptions()
        outputs = self._generate(jobs, preempt=True)
        if self._count_preemptions() == before:
            return Result("preemption", "FAIL", "no request was preempted")
        return self._judge("preemption", jobs, outputs)

    def _count_preemptions(self) -> int:
        metrics = (metric for metric in self.engine.get_metrics() if metric.name == "vllm:num_preemptions")
        return sum(of_type(metric, Counter).value for metric in metrics)

    def adapters(self, modules: Sequence[LoRAModulePath]) -> Iterator[Result]:
        """The reference has no adapters, so this shows only that each fits and runs."""
        for number, module in enumerate(modules, start=1):
            name = f"adapter {module.name}"
            try:
                adapter = LoRARequest(module.name, number, module.path)
                self._generate([(self._prompt(20), self._params())], adapter=adapter)
            except VLLMValidationError as error:
                yield Result(name, "FAIL", str(error))
            else:
                yield Result(name, "ok", "it loads and runs; its tokens are not judged")

    def _judge(self, name: str, jobs: Sequence[Job], outputs: list[RequestOutput] | None = None) -> Result:
        for (prompt, params), output in zip(jobs, outputs or self._generate(jobs), strict=True):
            if difference := self.reference.first_difference(prompt, params, output.outputs[0]):
                return Result(name, "FAIL", f"after a {len(prompt)}-token prompt, {difference}")
        return Result(name, "ok", f"{len(jobs) * OUTPUT_TOKENS} tokens agree with transformers")
