"""The commands and figures of docs/recipes.md. `python -m benchmarks.recipes` plans them again, and rewrites it."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.real_models import MODELS

PAGE = Path(__file__).parents[1] / "docs" / "recipes.md"
LOAD = "--input 1024 --output 256 --concurrency 32"
_SEQUENCES = "--max-num-seqs 64"


class Recipe(NamedTuple):
    checkpoint: str
    config: str  # in MODELS
    flags: str

    def command(self) -> str:
        return f"vllm serve {self.checkpoint} --device hpu {self.all_flags()}"

    def all_flags(self) -> str:
        return f"--max-model-len 32768 {_SEQUENCES} {self.flags}".strip()

    def plan_arguments(self, folder: Path) -> list[str]:
        (folder / "config.json").write_text(json.dumps(MODELS[self.config]))
        return [str(folder), "--card", "gaudi3", *self.all_flags().split(), *LOAD.split()]

    def row(self, plan: dict[str, Any]) -> str:
        cells = (
            self.checkpoint.partition("/")[2],
            plan["cards"] * plan["replicas"],
            f"{plan['weights_bytes'] / 2**30:.0f}",
            f"{plan['kv_cache_bytes'] / 2**30:.0f}",
            *(_rounded(figure) for figure in (plan["kv_cache_tokens"], plan["tokens_per_second"])),
            *(_rounded(plan[name]) for name in ("time_to_first_token_ms", "time_per_token_ms")),
        )
        return f"| {' | '.join(map(str, cells))} |"


RECIPES = (
    Recipe("meta-llama/Llama-3.1-8B-Instruct", "Llama-3.1-8B", ""),
    Recipe("Qwen/Qwen3.8-27B-FP8", "Qwen3.8-27B-FP8", "--language-model-only"),
    Recipe("Qwen/Qwen3-30B-A3B-Instruct-2507", "Qwen3-30B-A3B", ""),
    Recipe("meta-llama/Llama-3.3-70B-Instruct", "Llama-3.3-70B", "-tp 2 --quantization fp8 --kv-cache-dtype fp8"),
    Recipe("Qwen/Qwen3-Coder-Next-FP8", "Qwen3-Coder-Next-FP8", "-tp 2"),
    Recipe("openai/gpt-oss-120b", "GPT-OSS-120B", "-tp 2 --enable-expert-parallel"),
    Recipe("Qwen/Qwen3-235B-A22B-Instruct-2507-FP8", "Qwen3-235B-A22B-FP8", "-tp 4"),
    Recipe("meta-llama/Llama-3.1-405B-Instruct", "Llama-3.1-405B", "-tp 8 --quantization fp8 --kv-cache-dtype fp8"),
    Recipe("deepseek-ai/DeepSeek-R1", "DeepSeek-R1", "-tp 8 --enable-expert-parallel"),
    Recipe("zai-org/GLM-5-FP8", "GLM-5-FP8", "-tp 8 --enable-expert-parallel"),
)


def _rounded(figure: float) -> str:
    """To two digits, since no estimate is better."""
    return f"{float(f'{figure:.2g}'):,g}" if figure < 100 else f"{float(f'{figure:.2g}'):,.0f}"


def _planned(recipe: Recipe) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        command = [Path(sys.executable).with_name("vllm-gaudi"), "plan", *recipe.plan_arguments(Path(folder)), "--json"]
        return json.loads(subprocess.check_output(command))


def main() -> None:
    rows = "".join(f"{recipe.row(_planned(recipe))}\n" for recipe in RECIPES)
    commands = "".join(f"{recipe.command()}\n" for recipe in RECIPES)
    page = re.sub(r"(?m)(^\|---.*\n)(\|.*\n)*", lambda found: found[1] + rows, PAGE.read_text(), count=1)
    PAGE.write_text(re.sub(r"(?m)(^vllm serve .*\n)+", lambda _: commands, page, count=1))


if __name__ == "__main__":
    main()
