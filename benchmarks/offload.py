"""What a block costs on its way to the host and back, and what a hit from the host saves."""

import random
import statistics
import time
from typing import Any

import torch
from vllm import LLM, SamplingParams

from benchmarks.clock import MODEL

BLOCKS = 64
PROMPT_TOKENS = 2049


@torch.inference_mode()
def moves() -> dict[str, Any]:
    """Counts what one piece takes each way, on the stand-in."""
    from benchmarks.standin import Engine, compiles_since
    from vllm_gaudi.features.transfer.host_tier import Job

    engine = Engine("llama", kv_offloading_size=0.1)
    offload = engine.engine.engine_core.engine_core.model_executor.driver_worker.worker.connector
    figures: dict[str, Any] = {"block_bytes": offload.mover.page_bytes, "blocks_in_a_piece": offload.mover.most_pages}
    for name, submit in (("store", offload.tier.store), ("load", offload.tier.load)):
        torch.ops.standin.swap_record(True)
        submit(Job(0, range(1, 1 + BLOCKS), range(BLOCKS)))
        offload.tier.finish_all()
        record = torch.ops.standin.swap_record(False)
        figures[name] = {
            "launches": record.count("G") + record.count("E"),
            "uploads": record.count("U") + record.count("H"),
            "downloads": record.count("D"),
        }
    return {**figures, **compiles_since(engine.at_ready)}


def first_token(rounds: int = 3) -> dict[str, float]:
    """Median milliseconds on the CPU, for fresh prompts."""
    llm = LLM(MODEL, dtype="float32", max_model_len=4096, kv_offloading_size=1)
    seconds: dict[str, list[float]] = {"computed": [], "from_the_device": [], "from_the_host": []}
    for seed in range(rounds):
        tokens = random.Random(seed).choices(range(100, 40000), k=PROMPT_TOKENS)
        for name, times in seconds.items():
            if name == "from_the_host":
                assert llm.reset_prefix_cache()
            started = time.perf_counter()
            (output,) = llm.generate({"prompt_token_ids": tokens}, SamplingParams(max_tokens=1), use_tqdm=False)
            times.append(time.perf_counter() - started)
            assert output.num_cached_tokens == (0 if name == "computed" else PROMPT_TOKENS - 1)
    return {name: round(1e3 * statistics.median(times)) for name, times in seconds.items()}
