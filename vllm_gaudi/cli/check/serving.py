"""Runs a model through the paths where static-shape runners go wrong."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm import SamplingParams
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.exceptions import VLLMValidationError
from vllm.inputs import TokensPrompt
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput
from vllm.v1.metrics.reader import Counter

from vllm_gaudi.cli.check.engine import EngineCheck
from vllm_gaudi.cli.check.images import image_prompts
from vllm_gaudi.cli.check.reference import Reference
from vllm_gaudi.cli.check.reference_model import load_reference_model
from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.platform.images import takes_media
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES

OUTPUT_TOKENS = 12
Job = tuple[Any, SamplingParams]  # token ids, or a prompt with an image


class ServingCheck(EngineCheck):
    reserved_tokens = OUTPUT_TOKENS

    def load_reference(self) -> None:
        model = self.config.model_config
        reference, fp8_inputs = load_reference_model(self.config)
        if model.model_arch_config.quantization_config:
            rounds_to_fp8 = fp8_inputs and self.config.device_config.device_type == "hpu"
        else:
            rounds_to_fp8 = model.quantization is not None
        tolerance = 0.01 if model.dtype == torch.float32 else 0.5
        if rounds_to_fp8 or self.config.cache_config.cache_dtype in FP8_CACHES:  # which the reference does not
            tolerance = 1.5
        self.reference = Reference(reference, tolerance)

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
            {"logprobs": min(1, abs(self.config.model_config.max_logprobs))},
        ]
        yield self._judge("sampling options", [(self._prompt(20), self._params(**each)) for each in options])
        if takes_media(self.config.model_config):
            yield self._check_images()

    def _check_images(self) -> Result:
        prompts = list(image_prompts(self.config.model_config))
        params = self._params(logprobs=min(1, abs(self.config.model_config.max_logprobs)))
        needed = max(inputs["input_ids"].shape[1] for _, inputs in prompts) + OUTPUT_TOKENS
        if needed > self.config.model_config.max_model_len:
            return Result("images", "skip", f"they need a --max-model-len of {needed}")
        outputs = self._generate([(prompt, params) for prompt, _ in prompts])
        for (_, inputs), output in zip(prompts, outputs, strict=True):
            tokens = inputs["input_ids"][0].tolist()
            if output.prompt_token_ids != tokens:
                return Result("images", "skip", "vLLM and transformers make different prompts of one image")
            if difference := self.reference.first_difference(tokens, params, output.outputs[0], inputs):
                return Result("images", "FAIL", f"after an image, {difference}")
        return Result("images", "ok", f"{len(prompts) * OUTPUT_TOKENS} tokens agree with transformers")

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

    def _params(self, **options: Any) -> SamplingParams:
        return SamplingParams(**{"temperature": 0, **options}, max_tokens=OUTPUT_TOKENS, ignore_eos=True)

    def _generate(
        self, jobs: Sequence[Job], preempt: bool = False, adapter: LoRARequest | None = None
    ) -> list[RequestOutput]:
        for number, (prompt, params) in enumerate(jobs):
            inputs = TokensPrompt(prompt_token_ids=prompt) if isinstance(prompt, list) else prompt
            self.engine.add_request(str(number), inputs, params, lora_request=adapter)
        outputs = {}
        while self.engine.has_unfinished_requests():
            outputs.update({output.request_id: of_type(output, RequestOutput) for output in self.engine.step()})
            if preempt and any(len(output.outputs[0].token_ids) >= 3 for output in outputs.values()):
                preempt = False
                self.engine.reset_prefix_cache(reset_running_requests=True)  # takes every running request's blocks
        return [outputs[str(number)] for number in range(len(jobs))]

    def _judge(self, name: str, jobs: Sequence[Job], outputs: list[RequestOutput] | None = None) -> Result:
        for (prompt, params), output in zip(jobs, outputs or self._generate(jobs), strict=True):
            if difference := self.reference.first_difference(prompt, params, output.outputs[0]):
                return Result(name, "FAIL", f"after a {len(prompt)}-token prompt, {difference}")
        return Result(name, "ok", f"{len(jobs) * OUTPUT_TOKENS} tokens agree with transformers")
