"""What quantizing costs a real model, through the engine."""

import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer
from vllm import LLM, SamplingParams

from benchmarks.clock import MODEL
from examples.quantize import quantize
from vllm_gaudi.step.types import Batch, Hidden

WINDOWS = 16
TOKENS = 512
BLOCK = 128


def _save_in_blocks(folder: str) -> None:
    """As DeepSeek's checkpoints are."""
    tensors = load_file(hf_hub_download(MODEL, "model.safetensors"))
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        scales = F.max_pool2d(weight.abs()[None], BLOCK, ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[: len(weight), : weight.shape[1]]
        tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales
    save_file(tensors, Path(folder, "model.safetensors"))
    config = AutoConfig.from_pretrained(MODEL)
    config.quantization_config = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK] * 2,
    }
    config.save_pretrained(folder)


def _windows(count: int, tokens: int) -> list[Any]:
    """They are from the start of Python's language reference, as `help()` has it."""
    text = "".join(topics[name] for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(MODEL)(" ".join(text.split())[:60_000]).input_ids
    return [{"prompt_token_ids": ids[start : start + tokens]} for start in range(0, count * tokens, tokens)]


def of(kind: str | None = None, **options: Any) -> float:
    prompts = _windows(WINDOWS, TOKENS)
    with tempfile.TemporaryDirectory() as folder:
        if kind == "block":
            _save_in_blocks(folder)
        elif kind:
            quantize(MODEL, folder, kind, group_size=64)
        limits = {"max_model_len": TOKENS + 1, "max_num_seqs": 1, "kv_cache_memory_bytes": 64 << 20}
        source = folder if kind else MODEL
        llm = LLM(source, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, **limits, **options)
    logprobs = [
        report[token].logprob
        for result in llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
        for token, report in zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return round(math.exp(-sum(logprobs) / len(logprobs)), 2)


def of_decode_steps() -> float:
    """With an FP8 cache. Each step takes one token of each prompt, so all of them go through decode attention.

    The logits are made here from the final states, since the engine would run its head once for each token.
    """
    count = 32
    tokens = 128
    limits = {"max_model_len": tokens + 1, "max_num_seqs": count, "kv_cache_memory_bytes": 100 << 20}
    options: dict[str, Any] = {**limits, "block_size": 32, "kv_cache_dtype": "fp8", "long_prefill_token_threshold": 1}
    llm = LLM(MODEL, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, **options)
    client: Any = llm.llm_engine.engine_core
    runner = client.engine_core.model_executor.driver_worker.worker.runner
    forward = runner.forward
    states = []

    def forward_and_keep(batch: Batch) -> Hidden:
        hidden = forward(batch)
        assert [run.row for run in batch.prompt_runs] == list(range(count))
        states.append(hidden.states[:count].cpu().float())
        return hidden

    runner.forward = forward_and_keep
    prompts = _windows(count, tokens)
    llm.generate(prompts, SamplingParams(max_tokens=1), use_tqdm=False)
    head = load_file(hf_hub_download(MODEL, "model.safetensors"))["model.embed_tokens.weight"].float()
    targets = torch.tensor([prompt["prompt_token_ids"][1:] for prompt in prompts]).T
    losses = [F.cross_entropy(each @ head.T, target) for each, target in zip(states[:-1], targets, strict=True)]
    return round(float(torch.stack(losses).mean().exp()), 2)
