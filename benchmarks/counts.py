"""What a card would have to compile, launch, copy and compute, counted on the stand-in."""

import statistics
from typing import Any

from habana_frameworks.torch import hpu

from benchmarks.standin import THIN, Engine, since

OPTIONS: list[dict[str, Any]] = [
    {},
    {"temperature": 0.8, "top_p": 0.9},
    {"temperature": 0.7, "top_k": 40, "seed": 3},
    {"logprobs": 3},
    {"temperature": 0.8, "repetition_penalty": 1.2},
]


def traffic(model: str, seed: int = 0, thin: bool = False) -> dict[str, Any]:
    return traffic_on(Engine(model, THIN if thin else None, seed))


def traffic_on(engine: Engine) -> dict[str, Any]:
    """64 requests of chat-like lengths and mixed options, one every other step; then 32 that only decode."""
    prefix = engine.tokens(300)
    arrivals = []
    with engine.counting_decode_blocks() as blocks:
        for number in range(64):
            own = engine.tokens(min(1500, 1 + int(engine.random.lognormvariate(5.3, 1.0))))
            prompt = own if number % 3 else prefix + own
            engine.add(prompt, engine.random.randint(8, 96), **OPTIONS[number % len(OPTIONS)])
            arrivals.append(engine.step()["launches"])
            engine.step()
        engine.drain()
    done = since(engine.at_ready)["flops"]
    work = {
        "gflop": round(done / 1e9, 1),
        "work_over_useful": round(done / engine.useful_flops(), 3),
        "listed_over_needed_blocks": round(blocks["listed"] / blocks["needed"], 3),
    }
    decode = engine.decode_cost([engine.tokens(140) for _ in range(32)])
    mixed = {"median": statistics.median(arrivals), "most": max(arrivals)}
    return {**engine.compiles(), **work, "mixed_step_launches": mixed, "decode_step": decode}


def one_decode(model: str) -> dict[str, Any]:
    """For comparing settings."""
    engine = Engine(model, THIN)
    stalls = engine.decode_cost([engine.tokens(140) for _ in range(32)])["stalls"]
    return {**engine.compiles(), "stalls_per_decode_step": stalls}


def deep() -> dict[str, Any]:
    """32 layers: a decode step, and a chunk of 2,048 tokens beside a decode."""
    engine = Engine("llama", {**THIN, "num_hidden_layers": 32}, max_model_len=4096, max_num_batched_tokens=2049)
    decode = engine.decode_cost([engine.tokens(140) for _ in range(32)])
    engine.add(engine.tokens(8), 20)
    for _ in range(5):
        engine.step()
    engine.add(engine.tokens(2048), 1)
    mixed = engine.step()
    return {"decode_step": decode, "mixed_step": {name: mixed[name] for name in ("launches", "uploads")}}


def production() -> dict[str, Any]:
    """A prompt of nearly full length, then 256 requests that all share it."""
    limits = {"max_model_len": 32768, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
    engine = Engine("llama", {**THIN, "num_hidden_layers": 2}, num_gpu_blocks_override=None, **limits)
    prefix = engine.tokens(32700)
    for requests in (1, 256):
        for number in range(requests):
            engine.add(prefix + engine.tokens(1), 3, **OPTIONS[number % len(OPTIONS)])
        engine.drain()
    return {**engine.compiles(), "peak_share_of_memory": round(hpu.max_memory_allocated() / hpu.mem_get_info()[1], 4)}


def scaling() -> dict[str, Any]:
    """The plugin's host milliseconds per decode step, by sequences and by the length of their history."""
    engine = Engine("llama", THIN, max_num_seqs=320, max_num_batched_tokens=8192, num_gpu_blocks_override=2000)
    results = {}
    for rows, length in ((32, 140), (320, 140), (32, 1900)):
        prompts = [engine.tokens(length) for _ in range(rows)]
        results[f"{rows} sequences of {length} tokens"] = engine.decode_cost(prompts, steps=30)["plugin_ms"]
    return results
