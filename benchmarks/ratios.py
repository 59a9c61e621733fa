"""What a step reads and computes on the stand-in, over the least that it could. None depends on a model's size."""

import random
import tempfile
from math import ceil
from pathlib import Path
from typing import Any

from benchmarks.features import save_adapter
from benchmarks.standin import Engine, since

LAYERS = 2
BLOCK = 128
WIDTH = 32
SHAPE = {
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "vocab_size": 256,
}
LIMITS = {"max_model_len": 8192, "max_num_batched_tokens": 2048}
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NUMBERS_IN_A_BLOCK = LAYERS * 2 * BLOCK * 2 * 128


def _settled_decode(engine: Engine, prompts: list[list[int]]) -> dict[str, float]:
    """A short request follows each prompt, and leaves its blocks to the prefix cache."""
    for prompt in prompts:
        engine.add(prompt, 60)
        engine.add(engine.tokens(1 + len(prompt) // 4), 1)
    scheduler = engine.engine.engine_core.engine_core.scheduler
    while scheduler.waiting or len(scheduler.running) > len(prompts):
        engine.step()
    cost = [engine.step() for _ in range(4)][-1]
    engine.engine.abort_request([str(number) for number in range(1, engine.sent + 1)])
    engine.step()
    return cost


def _passes(engine: Engine, prompts: list[list[int]], cache_bytes: int) -> dict[str, float]:
    """The stand-in charges each write for the whole pool, so all bytes are those beyond a step of short requests."""
    long = _settled_decode(engine, prompts)
    short = _settled_decode(engine, [engine.tokens(4) for _ in prompts])
    return {
        "heavy_passes": round(long["heavy_bytes"] / cache_bytes, 2),
        "all_passes": round((long["bytes"] - short["bytes"]) / cache_bytes, 2),
    }


def decode(seed: int = 0, kv_cache_dtype: str = "auto") -> dict[str, float]:
    """Passes over the cache in use, which is 70% of the pool."""
    rng = random.Random(seed)
    blocks = [rng.randint(6, 10) for _ in range(rng.randint(14, 20))]
    pool = {"num_gpu_blocks_override": ceil(sum(blocks) / 0.7), "kv_cache_dtype": kv_cache_dtype}
    engine = Engine("llama", SHAPE, seed, **LIMITS, **pool)
    prompts = [engine.tokens((count - 1) * BLOCK + 40) for count in blocks]
    return _passes(engine, prompts, sum(blocks) * NUMBERS_IN_A_BLOCK * (1 if kv_cache_dtype == "fp8" else 2))


def shared(seed: int = 0) -> dict[str, float]:
    """Heavy passes over the distinct blocks of requests on one long prefix."""
    engine = Engine("llama", SHAPE, seed, **LIMITS)
    prefix_blocks = engine.random.randint(16, 22)
    prefix = engine.tokens(prefix_blocks * BLOCK)
    prompts = [prefix + engine.tokens(40) for _ in range(engine.random.randint(22, 28))]
    cache_bytes = (prefix_blocks + len(prompts)) * NUMBERS_IN_A_BLOCK * 2
    return {"heavy_passes": round(_settled_decode(engine, prompts)["heavy_bytes"] / cache_bytes, 2)}


def latent(seed: int = 0) -> dict[str, float]:
    """A prompt's work, over that of causal attention to expanded keys and values."""
    heads = 2
    sizes = {"kv_lora_rank": 512, "q_lora_rank": WIDTH, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128}
    shape = {**SHAPE, **sizes, "v_head_dim": 128, "head_dim": 64, "num_attention_heads": heads}
    engine = Engine("deepseek_v3", shape, seed, **LIMITS)
    length = engine.random.randint(7000, 8000)
    engine.add(engine.tokens(length), 1)
    engine.drain()
    return {"work": round(since(engine.at_ready)["flops"] / (LAYERS * heads * length**2 * (192 + 128)), 2)}


def adapters(seed: int = 0) -> dict[str, float]:
    """The work that LoRA adds with one of 32 slots in use, in that of a slot's layers.

    The embeddings and the head use every slot, unless they are left out of the target modules.
    """
    rank = 16
    rows = 16

    def flops(engine: Engine) -> float:
        return _settled_decode(engine, [engine.tokens(4) for _ in range(rows)])["flops"]

    def adapted(targets: list[str] | None) -> float:
        lora = {"max_loras": 32, "max_lora_rank": rank, "lora_target_modules": targets}
        engine = Engine("llama", SHAPE, seed, enable_lora=True, **lora)
        with tempfile.TemporaryDirectory() as folder:
            engine.adapters = [save_adapter(Path(folder, "adapter"), rank, engine.config)]
            return flops(engine)

    plain = flops(Engine("llama", SHAPE, seed))
    inputs_and_outputs = 2 * (WIDTH + 1024) + 2 * (WIDTH + 256) + 3 * 2 * WIDTH  # of the seven projections
    of_a_slot = 2 * rows * LAYERS * rank * inputs_and_outputs
    return {
        "layers": round((adapted(PROJECTIONS) - plain) / of_a_slot, 2),
        "with_tables": round((adapted(None) - plain) / of_a_slot, 2),
    }


def experts(seed: int = 0) -> dict[str, float]:
    """The work of a lone request's decode step, over that of its 8 experts of 64."""
    routing = {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    attention = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    shape: dict[str, Any] = {**SHAPE, **routing, **attention, "hidden_size": 256}
    engine = Engine("qwen3_moe", shape, seed)
    flops = _settled_decode(engine, [engine.tokens(engine.random.randint(4, 40))])["flops"]
    return {"work": round(flops / (2 * LAYERS * 8 * 3 * 256 * 512), 2)}
