"""Defines the engine that a check runs, and what is asked of it whatever its model does."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm import LLMEngine, SamplingParams
from vllm.engine.arg_utils import EngineArgs
from vllm.entrypoints.openai.models.protocol import LoRAModulePath
from vllm.inputs import TokensPrompt
from vllm.lora.request import LoRARequest
from vllm.outputs import RequestOutput

from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES

OUTPUT_TOKENS = 12
Job = tuple[Any, SamplingParams]  # token ids, or any other prompt
TEXT = (
    "The river rises in the hills above the town and runs for {} miles before it meets the sea. Barges once carried "
    "wool and slate down it, and the warehouses that stored them now hold shops, flats and a small museum. "
)


def start_engine(engine_args: EngineArgs) -> LLMEngine:
    """Small limits make chunking happen, and warm-up short. Whatever the user sets wins."""
    model = engine_args.create_model_config()
    sees = model.is_multimodal_model and not engine_args.language_model_only
    if engine_args.max_model_len is None:
        engine_args.max_model_len = min(4096 if sees else 1024, model.max_model_len)
    engine_args.max_num_seqs = engine_args.max_num_seqs or 8
    fewest_tokens = 512 if sees else 256
    if model.runner_type == "pooling" and not model.is_chunked_prefill_supported:
        fewest_tokens = model.max_model_len if engine_args.max_model_len < 0 else engine_args.max_model_len
    if not model.is_encoder_decoder and not engine_args.max_num_batched_tokens:  # whose step must hold a clip
        engine_args.max_num_batched_tokens = max(fewest_tokens, engine_args.max_num_seqs)
    engine_args.worker_extension_cls = "vllm_gaudi.cli.check.watch.WatchedWorker"
    engine_args.disable_log_stats = False
    engine = LLMEngine.from_engine_args(engine_args)
    engine.collective_rpc("start_watching")
    return engine


class EngineCheck:
    reserved_tokens = 0  # of the model's length, which no prompt may take

    def __init__(self, engine: LLMEngine) -> None:
        self.engine = engine
        self.config = engine.vllm_config
        self.longest = self.config.model_config.max_model_len - self.reserved_tokens
        self.random = random.Random(0)

    def load_reference(self) -> None:
        raise NotImplementedError

    def scenarios(self) -> Iterator[Result]:
        raise NotImplementedError

    def adapters(self, modules: Sequence[LoRAModulePath]) -> Iterator[Result]:
        return iter(())

    def aftermath(self) -> Iterator[Result]:
        ranks = self.engine.collective_rpc("stop_watching")
        compiles = max(rank["compiles"] for rank in ranks)
        if compiles and not ranks[0]["has_known_sizes"]:
            yield Result("compiles after warm-up", "warn", f"{compiles}; this model's tower cannot be padded")
        else:
            yield Result("compiles after warm-up", "FAIL" if compiles else "ok", str(compiles))
        fallbacks = sorted({op for rank in ranks for op in rank["fallbacks"]})
        if self.config.device_config.device_type == "cpu":
            yield Result("CPU fallbacks", "skip", "everything runs on the CPU")
        else:
            advice = "These ops are right but slow. Please report them, with --json." if fallbacks else ""
            yield Result("CPU fallbacks", "warn" if fallbacks else "ok", ", ".join(fallbacks) or "none", advice)

    def close(self) -> None:
        self.engine.engine_core.shutdown()

    def _tolerance(self, fp8_inputs: bool) -> float:
        """Says how far a logit may be from the reference's. `fp8_inputs` is as `load_reference_model` gives it."""
        model = self.config.model_config
        if model.model_arch_config.quantization_config:
            rounds_to_fp8 = fp8_inputs and self.config.device_config.device_type == "hpu"
        else:
            rounds_to_fp8 = model.quantization is not None
        if rounds_to_fp8 or self.config.cache_config.cache_dtype in FP8_CACHES:  # which the reference does not
            return 1.5
        return 0.01 if model.dtype == torch.float32 else 0.5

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

    def _prompt(self, length: int) -> list[int]:
        """Gives prose if there is a tokenizer, since rounding matters far more on nonsense. No two start alike."""
        length = min(length, self.longest)
        model = self.config.model_config
        if model.skip_tokenizer_init:
            return self.random.choices(range(model.get_vocab_size()), k=length)
        text = "".join(TEXT.format(self.random.randrange(1000)) for _ in range(length // 30 + 1))
        return self.engine.get_tokenizer().encode(f"{self.random.randrange(10**6)}. {text}")[:length]
