"""Runs each benchmark in a process of its own and prints one line for each."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "GLOO_SOCKET_IFNAME": "lo"}
ON_STANDIN = {"PYTHONPATH": str(ROOT / "tests" / "standin"), "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
UNWARMED = {**ON_STANDIN, "VLLM_SKIP_WARMUP": "1", "STANDIN_MEMORY_GIB": "8"}
ON_CPU = {"VLLM_GAUDI_DEVICE": "cpu"}
ESTIMATED = dict(ON_CPU)
ROUNDED_AGAIN = {"VLLM_HPU_FORCE_CHANNEL_FP8": "1"}
PLAIN_MODELS = ("llama", "qwen2", "phi3", "mixtral", "qwen3_moe")
FAMILIES = (
    *("gpt-oss", "gpt-oss-mxfp4", "gemma4", "gemma4-e4b", "qwen3-vl", "qwen3.5", "qwen3-next"),
    *("granite4", "nemotron-h", "falcon-h1", "lfm2"),
)
WITH_IMAGES = ("smolvlm", "gemma3", "qwen2_5_vl", "qwen3_vl", "gemma4")
BENCHMARKS = {
    **{name: (f"counts.traffic({name!r}, {{seed}})", ON_STANDIN) for name in PLAIN_MODELS},
    "quick": ("counts.traffic('llama', {seed})", {**ON_STANDIN, "VLLM_GAUDI_QUICK_WARMUP": "1"}),
    "deep": ("counts.deep()", UNWARMED),
    "long-prompt": ("traffic.long_prompt()", UNWARMED),
    "longest-prompt": ("traffic.longest_prompt()", UNWARMED),
    "longest-capped-prompt": ("traffic.longest_prompt(soft_cap=True)", UNWARMED),
    "sampling": ("traffic.sampling()", UNWARMED),
    "history": ("traffic.history()", UNWARMED),
    "window": ("traffic.history(window=256)", UNWARMED),
    **{
        f"ratio-{name}": (f"ratios.{name}({{seed}})", UNWARMED)
        for name in ("experts", "decode", "shared", "latent", "adapters")
    },
    "ratio-decode-fp8": ("ratios.decode({seed}, 'fp8')", UNWARMED),
    "calibration": ("estimates.calibration()", ESTIMATED),
    **{f"goal-{name}": (f"estimates.goal({name!r})", ESTIMATED) for name in ("8b", "70b", "30b")},
    "sparse": ("sparse.decode(2048, 32768)", ESTIMATED),
    "offload": ("offload.moves()", ON_STANDIN),
    "offload-hit": ("offload.first_token()", ON_CPU),
    "no-delay": ("counts.one_decode('llama')", {**ON_STANDIN, "VLLM_DELAYED_SAMPLING": "0"}),
    "wrapper": ("counts.one_decode('mistral')", ON_STANDIN),  # it has a residual in every vLLM
    "no-wrapper": ("counts.one_decode('mistral')", {**ON_STANDIN, "VLLM_GAUDI_ZERO_RESIDUAL": "0"}),
    "production": ("counts.production()", {**ON_STANDIN, "STANDIN_MEMORY_GIB": "0.75"}),
    "scaling": ("counts.scaling()", {**ON_STANDIN, "VLLM_SKIP_WARMUP": "1"}),
    **{
        f"{name}-{model}": (f"quantized.weights({model!r}, {name!r})", ON_STANDIN)
        for name in ("fp8", "fp8-block", "awq")
        for model in ("llama", "mixtral")
    },
    "fp8-at-load": ("quantized.at_load()", UNWARMED),
    "cache": ("quantized.cache('llama')", ON_STANDIN),
    "cache-fp8": ("quantized.cache('llama', 'fp8')", ON_STANDIN),
    "cache-latent": ("quantized.cache('deepseek_v3')", ON_STANDIN),
    "cache-expanded": ("quantized.cache('deepseek_v3')", {**ON_STANDIN, "VLLM_MLA_DISABLE": "1"}),
    **{f"{name}-{depth}": (f"families.counts({name!r}, {depth})", ON_STANDIN) for name in FAMILIES for depth in (4, 8)},
    "windows-freed": ("families.requests_in_memory(freed=True)", UNWARMED),
    "windows-kept": ("families.requests_in_memory(freed=False)", UNWARMED),
    **{
        name: (f"features.speculation({name!r}, {{seed}})", ON_STANDIN)
        for name in ("ngram_gpu", "draft_model", "eagle")
    },
    "lora": ("features.lora({seed})", ON_STANDIN),
    **{f"images-{name}": (f"images.compiles({name!r}, {{seed}})", ON_STANDIN) for name in WITH_IMAGES},
    "perplexity": ("perplexity.of()", UNWARMED),
    "perplexity-fp8": ("perplexity.of('fp8')", UNWARMED),
    "perplexity-fp8-weights-only": ("perplexity.of('fp8')", {**UNWARMED, "VLLM_GAUDI_FUSED_FP8_GEMM": "0"}),
    "perplexity-fp8-block": ("perplexity.of('block')", UNWARMED),
    "perplexity-fp8-block-rounded": ("perplexity.of('block')", {**UNWARMED, **ROUNDED_AGAIN}),
    "perplexity-fp8-cache": ("perplexity.of(kv_cache_dtype='fp8')", UNWARMED),
    "perplexity-fp8-decode": ("perplexity.of_decode_steps()", UNWARMED),
    "perplexity-fp8-decode-widened": ("perplexity.of_decode_steps()", {**UNWARMED, "VLLM_GAUDI_FP8_ATTENTION": "0"}),
    "perplexity-w4a16": ("perplexity.of('w4a16')", UNWARMED),
    "gating": ("clock.gating()", ON_CPU),
    "throughput": ("clock.throughput()", ON_CPU),
    "full-precision": ("clock.throughput_of_full_precision()", ON_CPU),
    "drafts-ngram": ("drafting.race('ngram')", ON_CPU),
    "drafts-135M": ("drafting.race('135M')", ON_CPU),
    "embedding": ("embedding.race()", ON_CPU),
    "large-requests": ("limits.generating()", ON_CPU),
    "speech": ("speech.race()", ON_CPU),
    "large-embeddings": ("limits.pooling()", ON_CPU),
    "cold-start": ("clock.cold_start()", ON_CPU),
    **{f"plan-{cards}": (f"commands.plan({cards})", ON_CPU) for cards in (1, 4)},
    **{f"reference-{layers}": (f"commands.reference({layers})", ON_CPU) for layers in (2, 8)},
}


def run(call: str, env: dict[str, str]) -> Any:
    with tempfile.NamedTemporaryFile("r") as result:
        script = f"import json; from benchmarks import {call.partition('.')[0]}; text = json.dumps({call})\n"
        script += f"with open({result.name!r}, 'w') as file: file.write(text)"
        env = {**os.environ, **LOOPBACK, **env}
        done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{call} failed:\n{done.stderr[-3000:]}")
        return json.load(result)


def main() -> None:
    parser = argparse.ArgumentParser(prog="make bench ARGS=...", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of {', '.join(BENCHMARKS)}; all by default")
    parser.add_argument("--seed", type=int, default=0, help="of the mixed traffic and of the ratios' requests")
    parser.add_argument("--chart", action="store_true", help="redraw docs/performance.svg from the llama run")
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no such benchmark: {', '.join(unknown)}")
    for name in args.names or BENCHMARKS:
        call, env = BENCHMARKS[name]
        result = run(call.format(seed=args.seed), env)
        place = "an estimate" if env is ESTIMATED else "on the CPU" if env is ON_CPU else "on the stand-in"
        print(f"{name} ({place}): {json.dumps(result)}", flush=True)
        if args.chart and name == "llama":
            from benchmarks.chart import draw

            draw(result, ROOT / "docs" / "performance.svg")


if __name__ == "__main__":
    main()
