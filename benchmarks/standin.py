"""Engines of random weights on the stand-in device, and what one of their steps costs."""

import contextlib
import json
import random
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from habana_frameworks.torch._compile import snapshot
from vllm import LLM, SamplingParams

from vllm_gaudi.step.shapes import DecodeShape
from vllm_gaudi.step.types import Request, StepPlan

VOCABULARY = 1024
SHAPE = {
    "hidden_size": 256,
    "intermediate_size": 2048,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
    "torch_dtype": "bfloat16",
}
_TOP_2 = {"num_experts_per_tok": 2, "intermediate_size": 1024}
MODELS: dict[str, dict[str, Any]] = {
    "llama": {"architectures": ["LlamaForCausalLM"]},
    "qwen2": {"architectures": ["Qwen2ForCausalLM"]},
    "phi3": {"architectures": ["Phi3ForCausalLM"], "pad_token_id": None, "eos_token_id": None},
    "mistral": {"architectures": ["MistralForCausalLM"]},
    "gemma2": {"architectures": ["Gemma2ForCausalLM"], "layer_types": ["full_attention"], "sliding_window": None},
    "deepseek_v3": {"architectures": ["DeepseekV3ForCausalLM"], "first_k_dense_replace": 4},
    "mixtral": {"architectures": ["MixtralForCausalLM"], "num_local_experts": 8, **_TOP_2},
    "qwen3_moe": {"architectures": ["Qwen3MoeForCausalLM"], "num_experts": 8, "moe_intermediate_size": 1024, **_TOP_2},
}
LIMITS = {"max_model_len": 2048, "max_num_seqs": 32, "max_num_batched_tokens": 1024, "num_gpu_blocks_override": 600}
# For runs that only count shapes or time the host, where the layers' size is beside the point.
THIN = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 1}


def _with_tower(config: dict[str, Any]) -> dict[str, Any]:
    """A model that has one keeps the rest of its config apart."""
    if "vision_config" not in config:
        return config
    outer = {key: config[key] for key in ("model_type", "architectures", "vision_config", "torch_dtype")}
    return {**outer, "text_config": {key: value for key, value in config.items() if key not in outer}}


class Engine:
    def __init__(
        self, model: str, shape: dict[str, Any] | None = None, seed: int = 0, weights: Path | None = None, **limits: Any
    ) -> None:
        with tempfile.TemporaryDirectory() as folder:
            config = {**SHAPE, "model_type": model, **MODELS.get(model, {}), **(shape or {})}
            Path(folder, "config.json").write_text(json.dumps(_with_tower(config)))
            if weights:
                Path(folder, weights.name).symlink_to(weights)
            options = {"load_format": "auto" if weights else "dummy", "skip_tokenizer_init": True, **LIMITS, **limits}
            self.engine = LLM(folder, **options).llm_engine
        self.at_ready = snapshot()
        self.random = random.Random(seed)
        self.sent = 0
        self._vllm_seconds = 0.0
        self.config = config
        self.finished: list[Any] = []
        self.adapters: list[Any] = [None]  # requests take them in turns
        core = self.engine.engine_core.engine_core
        self.runner = core.model_executor.driver_worker.worker.runner
        scheduler = core.scheduler
        outputs = self.engine.output_processor
        for owner, name in ((scheduler, "schedule"), (scheduler, "update_from_output"), (outputs, "process_outputs")):
            setattr(owner, name, self._clocked(getattr(owner, name)))

    def _clocked(self, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            self._vllm_seconds -= time.perf_counter()
            result = method(*args, **kwargs)
            self._vllm_seconds += time.perf_counter()
            return result

        return call

    def tokens(self, count: int) -> list[int]:
        return self.random.choices(range(self.config["vocab_size"]), k=count)

    def add(self, prompt: list[int], count: int, **options: Any) -> None:
        self.sent += 1
        params = SamplingParams(**{"temperature": 0, **options}, max_tokens=count, ignore_eos=True)
        adapter = self.adapters[self.sent % len(self.adapters)]
        self.engine.add_request(str(self.sent), {"prompt_token_ids": prompt}, params, lora_request=adapter)

    def step(self) -> dict[str, float]:
        """The plugin's host time is the step's, less the graphs' and vLLM's scheduling and output processing."""
        before = snapshot()
        self._vllm_seconds = 0.0
        started = time.perf_counter()
        outputs = self.engine.step()
        seconds = time.perf_counter() - started
        used = since(before)
        self.finished += [output for output in outputs if output.finished]
        return {
            "launches": used["graph_calls"] + used["eager_ops"],
            "uploads": used["copies_to_device"] + used["hidden_uploads"],
            "bytes": used["bytes"],
            "heavy_bytes": used["heavy_bytes"],
            "flops": used["flops"],
            "reads": used["reads_to_host"],
            "stalls": used["stalls"],
            "plugin_ms": 1e3 * (seconds - used["graph_seconds"] - self._vllm_seconds),
            "vllm_ms": 1e3 * self._vllm_seconds,
        }

    def drain(self) -> None:
        while self.engine.has_unfinished_requests():
            self.step()

    def useful_flops(self) -> int:
        """The matrix products that the finished requests needed: no padding, no masked score, no cached token."""
        config = self.config
        total = 0
        width = config["hidden_size"]
        inner = config["intermediate_size"] * config.get("num_experts_per_tok", 1)
        queries, keys = (config[heads] * config["head_dim"] for heads in ("num_attention_heads", "num_key_value_heads"))
        for request in self.finished:
            sampled = len(request.outputs[0].token_ids)
            contexts = range(request.num_cached_tokens + 1, len(request.prompt_token_ids) + sampled)
            layer = len(contexts) * width * (2 * queries + 2 * keys + 3 * inner) + sum(contexts) * 2 * queries
            total += 2 * (config["num_hidden_layers"] * layer + sampled * width * config["vocab_size"])
        return total

    def decode_cost(
        self, prompts: list[list[int]], settle: int = 12, steps: int = 40, **options: Any
    ) -> dict[str, float]:
        """Medians over steps in which all `prompts` decode, greedily unless `options` say otherwise."""
        for prompt in prompts:
            self.add(prompt, (settle + steps + 2) * self.runner.buckets.limits.decode_query_len, **options)
        costs = [self.step() for _ in range(settle + steps)][settle:]
        self.drain()
        cost = {key: round(statistics.median(each[key] for each in costs), 2) for key in costs[0]}
        return {**cost, "plugin_over_vllm": round(cost["plugin_ms"] / cost["vllm_ms"], 2)}

    @contextlib.contextmanager
    def counting_decode_blocks(self) -> Iterator[Counter[str]]:
        """How many blocks the decode steps within need, and how many they list."""
        blocks: Counter[str] = Counter()
        layout = self.runner.cache.layout
        pack = layout.pack

        def count_and_pack(shape: Any, contents: Any, attention: Any) -> Any:
            if isinstance(shape, DecodeShape):
                blocks.update(listed=sum(shape.block_lists), needed=sum(len(each.ids) for each in attention))
            return pack(shape, contents, attention)

        with mock.patch.object(layout, "pack", count_and_pack):
            yield blocks

    def peak_of_step(self, start: int, length: int) -> int:
        """Bytes held at once by one chunk of a prompt whose earlier blocks are taken as computed."""
        end = start + length
        request = Request("long", np.array(self.tokens(end)), end)
        blocks = {"long": [range(1, 1 + self.runner.buckets.limits.blocks_per_request)] * len(self.runner.cache.groups)}

        def run() -> None:
            self.runner.execute_model(StepPlan((), [request], blocks, ["long"], [start], [length]))
            self.runner.sample_tokens()()

        return self.runner.device.peak_memory(run)

    def compiles(self) -> dict[str, int]:
        return compiles_since(self.at_ready)


def compiles_since(at_ready: dict[str, Any]) -> dict[str, int]:
    later = since(at_ready)
    return {
        "graphs_at_ready": at_ready["graphs"],
        "shapes_at_ready": at_ready["recipes"] + at_ready["eager_recipes"],
        "ops_at_ready": at_ready["recipe_ops"] + at_ready["eager_recipes"],
        "graphs_after_ready": later["graphs"],
        "shapes_after_ready": later["recipes"] + later["eager_recipes"],
    }


def since(before: dict[str, Any]) -> dict[str, Any]:
    return {key: value - before[key] for key, value in snapshot().items()}
