"""Generates from SmolLM2 with `vllm_gaudi.ops` and no vLLM. transformers supplies the weights and the tokenizer."""

import argparse
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from vllm_gaudi import ops

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_SIZE = 128
NEW_TOKENS = 12


def next_token(
    model: Any, ids: Tensor, positions: Tensor, caches: list[ops.KVCache], attend: Callable[..., Tensor], fused: bool
) -> Tensor:
    def norm(x: Tensor, module: Any) -> Tensor:
        return ops.rms_norm(x, module.weight, module.variance_epsilon, fused=fused)

    angles = positions[:, None] * model.model.rotary_emb.inv_freq
    x = model.model.embed_tokens(ids)
    for layer, cache in zip(model.model.layers, caches, strict=True):
        attention = layer.self_attn
        normed = norm(x, layer.input_layernorm)
        query, key, value = (
            project(normed).view(len(ids), -1, attention.head_dim)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        query, key = (ops.rotary(each, angles.cos(), angles.sin(), fused=fused) for each in (query, key))
        cache.write(positions, key, value)  # with blocks 0, 1, 2... in order, a token's slot is its position
        x = x + attention.o_proj(attend(query, positions, cache).flatten(1))
        x = x + layer.mlp(norm(x, layer.post_attention_layernorm))
    return model.lm_head(norm(x[-1:], model.model.norm)).argmax(-1)


@torch.inference_mode()
def generate(prompt: list[int], device: str) -> list[int]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    config = model.config
    fused = device == "hpu"
    count = (len(prompt) + NEW_TOKENS) // BLOCK_SIZE + 1
    shape = (count, BLOCK_SIZE, config.num_key_value_heads, config.head_dim)
    caches = [ops.KVCache.zeros(*shape, torch.float32, device) for _ in model.model.layers]
    blocks = ops.BlockList.join([range(count)], BLOCK_SIZE, device=device)
    rule = ops.AttentionRule(scale=config.head_dim**-0.5)

    def prefill(query: Tensor, positions: Tensor, cache: ops.KVCache) -> Tensor:
        return ops.prefill_attention(query, positions, torch.zeros_like(positions), cache, blocks, rule, fused=fused)

    def decode(query: Tensor, positions: Tensor, cache: ops.KVCache) -> Tensor:
        return ops.paged_attention(query, positions, cache, blocks, rule)

    positions = torch.arange(len(prompt), device=device)
    output = [next_token(model, torch.tensor(prompt).to(device), positions, caches, prefill, fused)]
    while len(output) < NEW_TOKENS:  # every step has the same shapes, and the token never leaves the device
        positions = positions[-1:] + 1
        output.append(next_token(model, output[-1], positions, caches, decode, fused))
    return torch.cat(output).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The three primary colours are")
    parser.add_argument("--device", choices=("cpu", "hpu"), default="cpu")
    parser.add_argument("--ids", action="store_true", help="print the prompt's and the output's token ids")
    args = parser.parse_args()
    if args.device == "hpu":
        importlib.import_module("habana_frameworks.torch")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(args.prompt)
    output = generate(prompt, args.device)
    print(tokenizer.decode(prompt + output))
    if args.ids:
        print(*prompt)
        print(*output)


if __name__ == "__main__":
    main()
