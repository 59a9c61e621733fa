"""The mixed traffic on the stand-in, on thin layers, with speculation or with LoRA."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest

from benchmarks.counts import traffic_on
from benchmarks.standin import MODELS, SHAPE, THIN, Engine

DRAFTS = 3
SLOTS = 4
_KEPT = ("graphs_at_ready", "shapes_at_ready", "ops_at_ready", "graphs_after_ready", "shapes_after_ready")


def speculation(method: str, seed: int = 0) -> dict[str, Any]:
    """A drafter that is a model has one layer."""
    with tempfile.TemporaryDirectory() as folder:
        asked: dict[str, Any] = {"method": method, "num_speculative_tokens": DRAFTS}
        if method != "ngram_gpu":
            config = {**SHAPE, **THIN, **MODELS["llama"], "model_type": "llama", "num_hidden_layers": 1}
            Path(folder, "config.json").write_text(json.dumps(config))
            asked["model"] = folder
        engine = Engine("llama", THIN, seed, speculative_config=asked, async_scheduling=True)
    return _counts(traffic_on(engine))


def lora(seed: int = 0) -> dict[str, Any]:
    """Base requests and four adapters take turns. Then twice as many adapters take turns in the same slots."""
    engine = Engine("llama", THIN, seed, enable_lora=True, max_loras=SLOTS)
    with tempfile.TemporaryDirectory() as folder:
        adapters = [
            save_adapter(Path(folder, str(number)), number, engine.config) for number in range(1, 2 * SLOTS + 1)
        ]
        engine.adapters = [None, *adapters[:SLOTS]]
        result = traffic_on(engine)
        engine.adapters = adapters
        for _ in range(4 * SLOTS):
            engine.add(engine.tokens(20), 3)
        engine.drain()
    return _counts({**result, **engine.compiles()})


def save_adapter(folder: Path, rank: int, config: dict[str, Any]) -> LoRARequest:
    sizes = {"A": (rank, config["hidden_size"]), "B": (config["intermediate_size"], rank)}
    tensors = {
        f"base_model.model.model.layers.{layer}.mlp.up_proj.lora_{half}.weight": torch.randn(size) / 100
        for layer in range(config["num_hidden_layers"])
        for half, size in sizes.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, rank, str(folder))


def _counts(result: dict[str, Any]) -> dict[str, Any]:
    """Without the figures that take a step to give one token."""
    return {name: result[name] for name in (*_KEPT, "mixed_step_launches", "decode_step")}
