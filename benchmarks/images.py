"""What 50 images of random sizes compile on the stand-in. The models are the tests' tiny ones."""

import random
from typing import Any

from habana_frameworks.torch._compile import snapshot
from vllm import LLM, SamplingParams

from benchmarks.standin import compiles_since
from tests.support.vision import picture, tiny_vision

IMAGES = 50
LIMITS = {"max_model_len": 1024, "max_num_seqs": 8, "max_num_batched_tokens": 256, "num_gpu_blocks_override": 80}


def compiles(name: str, seed: int = 0) -> dict[str, Any]:
    folder, judge = tiny_vision(name)
    sizing = {"mm_processor_kwargs": {"max_pixels": 64 * 900}} if name.startswith("qwen") else {}
    llm = LLM(folder, dtype="bfloat16", **LIMITS, **sizing)
    at_ready = snapshot()
    generator = random.Random(seed)
    sizes = [(generator.randint(16, 320), generator.randint(16, 320)) for _ in range(IMAGES)]
    prompts = [judge.prompt(("what is this", picture(*size))) for size in sizes]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=4), use_tqdm=False)
    monitor = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker.runner.monitor
    return {
        "prompt_lengths": len({len(output.prompt_token_ids) for output in outputs}),
        **compiles_since(at_ready),
        "counted_by_the_metric": monitor.late_compiles,
    }
