"""The host's memory and time for `vllm-gaudi plan`, and for the reference of `vllm-gaudi check`."""

import json
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

_LLAMA: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_WIDTHS_OF_8B: dict[str, Any] = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
_WIDTHS_OF_70B: dict[str, Any] = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}


def plan(cards: int) -> dict[str, Any]:
    """For the config of Llama-3.1-70B."""
    with tempfile.TemporaryDirectory() as folder:
        LlamaConfig(**_LLAMA, **_WIDTHS_OF_70B, num_hidden_layers=80).save_pretrained(folder)
        command = [str(Path(sys.executable).with_name("vllm-gaudi")), "plan", folder, "--card", "gaudi3", "--json"]
        report = json.loads(subprocess.run([*command, "-tp", str(cards)], stdout=subprocess.PIPE).stdout)
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    figures = {name: report[name] for name in ("fits", "weights_bytes", "kv_cache_tokens", "shapes", "alternatives")}
    return {**figures, "processor_seconds": round(usage.ru_utime + usage.ru_stime), "peak_gb": usage.ru_maxrss / 1e6}


def reference(layers: int) -> dict[str, float]:
    """For made-up weights with the widths of Llama-3.1-8B. The peak counts the pages of mapped files too."""
    from vllm import EngineArgs

    from vllm_gaudi.cli.check.reference import Reference
    from vllm_gaudi.cli.check.reference_model import load_reference_model

    with tempfile.TemporaryDirectory() as folder:
        outline = LlamaConfig(**_LLAMA, **_WIDTHS_OF_8B, num_hidden_layers=layers)
        parameters = _write_checkpoint(outline, Path(folder))
        config = EngineArgs(folder, skip_tokenizer_init=True).create_engine_config()
        process = psutil.Process()
        sizes = [process.memory_info().rss]
        with ThreadPoolExecutor(1) as pool:
            judging = pool.submit(lambda: Reference(load_reference_model(config)[0], 0).logits([1] * 16, [1]))
            while not wait([judging], timeout=0.005).done:
                sizes.append(process.memory_info().rss)
            judging.result()
    return {"whole_in_float32_gb": 4 * parameters / 1e9, "peak_growth_gb": (max(sizes) - sizes[0]) / 1e9}


def _write_checkpoint(config: LlamaConfig, folder: Path) -> int:
    config.save_pretrained(folder)
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(config)
    for name, weight in outline.named_parameters():
        save_file({name: torch.full(weight.shape, 1e-3, dtype=torch.bfloat16)}, folder / f"{name}.safetensors")
    return outline.num_parameters()
