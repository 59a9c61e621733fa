"""The bytes that long prompts, long histories and sampling make a card move, counted on the stand-in."""

from typing import Any

from habana_frameworks.torch._compile import snapshot

from benchmarks.standin import Engine, since

# Llama 3's vocabulary and one of its key heads, on layers so thin that attention and sampling are all that counts.
LAYERS = 2
HEADS = 4
HEAD_SIZE = 128
VOCABULARY = 128_256
SHAPE = {
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": 1,
    "head_dim": HEAD_SIZE,
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 32,
}
LIMITS = {"max_model_len": 16384, "max_num_batched_tokens": 8192}
SEQUENCES = 24
SHORT_HISTORY = 8
LONG_HISTORY = 1100
LOGITS_BYTES = SEQUENCES * VOCABULARY * 4
HISTORY_BYTES = SEQUENCES * (LONG_HISTORY - SHORT_HISTORY) * LAYERS * 2 * HEAD_SIZE * 2


def _decode_step(engine: Engine, history: int, **options: Any) -> dict[str, float]:
    return engine.decode_cost([engine.tokens(history) for _ in range(SEQUENCES)], settle=8, steps=3, **options)


def long_prompt(length: int = 16_000) -> dict[str, float]:
    engine = Engine("llama", SHAPE, **LIMITS)
    engine.add(engine.tokens(length), 1)
    engine.drain()
    used = since(engine.at_ready)
    pairs = LAYERS * length * (length + 1) / 2
    return {
        "launches_per_layer": (used["graph_calls"] + used["eager_ops"]) / LAYERS,
        "heavy_bytes_per_pair": round(used["heavy_bytes"] / pairs, 2),
        "bytes_per_pair": round(used["bytes"] / pairs, 2),
        "work_over_useful": round(used["flops"] / engine.useful_flops(), 2),
    }


def sampling() -> dict[str, float]:
    """In copies of the real rows' logits."""
    engine = Engine("llama", SHAPE)
    greedy = _decode_step(engine, SHORT_HISTORY)["bytes"]
    top_p = _decode_step(engine, SHORT_HISTORY, temperature=0.8, top_p=0.9)["bytes"]
    penalty = _decode_step(engine, SHORT_HISTORY, frequency_penalty=0.5)["bytes"]
    figures = {"greedy_step": greedy, "top_p_extra": top_p - greedy, "penalty_extra": penalty - greedy}
    return {name: round(moved / LOGITS_BYTES, 1) for name, moved in figures.items()}


def history(window: int | None = None) -> dict[str, float]:
    """A decode step's heavy bytes, in copies of all the keys and values that its sequences have."""
    engine = Engine("mistral", {**SHAPE, "sliding_window": window}, **LIMITS)
    short = _decode_step(engine, SHORT_HISTORY)["heavy_bytes"]
    long = _decode_step(engine, LONG_HISTORY)["heavy_bytes"]
    return {"for_the_history": round((long - short) / HISTORY_BYTES, 1), "whole_step": round(long / HISTORY_BYTES, 1)}


def longest_prompt(soft_cap: bool = False) -> dict[str, float]:
    """The peak memory of the last step of 131,072 tokens, beyond the weights and the cache."""
    length = 131_072
    shape = {**SHAPE, "num_hidden_layers": 1, "vocab_size": 1024, "max_position_embeddings": length}
    chunk = 512 if soft_cap else 8192  # tiles run one after the other, so more of them would only take longer
    model = "gemma2" if soft_cap else "llama"
    limits = {"max_model_len": length, "max_num_batched_tokens": 8192, "max_num_seqs": 2}
    engine = Engine(model, shape, num_gpu_blocks_override=1100, **limits)
    before = snapshot()
    peak = engine.peak_of_step(start=length - chunk, length=chunk)
    return {"peak_mib": round(peak / 2**20), "launches": since(before)["graph_calls"]}
