"""The estimate of `vllm-gaudi plan` for real models: its calibration on published speeds, and our goals by it."""

import json
import math
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, NamedTuple
from unittest import mock

from benchmarks.real_models import MODELS
from vllm_gaudi.cli.arguments import read_serve_flags
from vllm_gaudi.cli.load import Load, Step
from vllm_gaudi.cli.plan.card import CardModel
from vllm_gaudi.cli.plan.command import CARD_GIB
from vllm_gaudi.cli.plan.speed.estimate import Estimate, StepEstimate, estimate, estimate_step
from vllm_gaudi.cli.plan.speed.rates import Calibration
from vllm_gaudi.cli.plan.start import leave_this_machines_device, plan_start
from vllm_gaudi.cli.plan.worker import PlannedWorker


class Server(NamedTuple):
    model: str
    card: str
    flags: str = ""
    variables: Mapping[str, str] = MappingProxyType({})  # which choose the paths that Intel's software took


class Figure(NamedTuple):
    load: Load
    tokens_per_second: float
    of: Literal["all", "one stream", "one stream with its prompt"] = "all"


_FP8 = "--quantization fp8 --kv-cache-dtype fp8"
_STATIC = f"{_FP8} --max-model-len 4096 --max-num-batched-tokens 8192"
_1546 = f"{_FP8} -tp 2 --max-model-len 8192 --max-num-seqs 192"
_RECIPE = "--max-model-len 8192 --max-num-seqs 32"
_CHANNELS = {"VLLM_HPU_FORCE_CHANNEL_FP8": "1"}
_STOCK_EXPERTS = {"VLLM_GAUDI_GATHER_EXPERTS": "0", "VLLM_GAUDI_MOE_TUNING": "0"}


def _streams(input_tokens: int, output: int, speeds: dict[int, float], with_prompt: bool = False) -> list[Figure]:
    of: Any = "one stream with its prompt" if with_prompt else "one stream"
    return [Figure(Load(input_tokens, output, streams), speed, of) for streams, speed in speeds.items()]


# docs/estimate.md names the sources. Where they give no prompt's length, it is taken to be 256.
PUBLISHED = [
    (
        Server("Llama-3.1-8B", "gaudi3", f"{_STATIC} --max-num-seqs 768"),
        [Figure(Load(128, 2048, 768), 18830), Figure(Load(2048, 2048, 364), 7405)],
    ),
    (
        Server("Llama-3.1-8B", "gaudi2", f"{_STATIC} --max-num-seqs 320"),
        [Figure(Load(128, 2048, 289), 11138), Figure(Load(2048, 2048, 155), 5511)],
    ),
    (
        Server("Llama-3.3-70B", "gaudi3", f"{_STATIC} -tp 2 --max-num-seqs 256"),  # 3.1 has the same shape
        [Figure(Load(2048, 128, 223), 497), Figure(Load(2048, 2048, 175), 2588)],
    ),
    (Server("Llama-3.3-70B", "gaudi3", _1546), [Figure(Load(4096, 1024, 192), 1074)]),
    (
        Server("Llama-3.3-70B", "gaudi3", _1546, {"VLLM_GAUDI_IN_PLACE_DECODE": "0"}),
        [Figure(Load(4096, 1024, 192), 816)],
    ),
    (
        Server("Qwen3.8-27B-FP8", "gaudi2", f"{_RECIPE} --language-model-only", _CHANNELS),
        _streams(1000, 256, {1: 46, 8: 30, 32: 18}),
    ),
    (
        Server("Qwen3.6-35B-A3B-FP8", "gaudi2", f"{_RECIPE} --language-model-only", _CHANNELS),
        _streams(256, 256, {1: 74.5, 8: 26.5}),
    ),
    (
        Server("Qwen3-Coder-Next", "gaudi2", f"{_RECIPE} -tp 4", _STOCK_EXPERTS),
        _streams(256, 256, {1: 12.7, 8: 11.6}, with_prompt=True),
    ),
    (Server("Qwen3-30B-A3B", "gaudi2", _RECIPE, _STOCK_EXPERTS), _streams(400, 1500, {1: 82, 8: 38})),
    (
        Server("GPT-OSS-120B", "gaudi2", f"{_RECIPE} -tp 4 --enable-expert-parallel", _STOCK_EXPERTS),
        _streams(3200, 1024, {1: 57, 4: 20, 16: 10}),
    ),
    (
        Server("Muse-Glimmer-30B", "gaudi2", "--max-model-len 8192 --max-num-seqs 192 -tp 2 --language-model-only"),
        _streams(285, 512, {1: 50, 64: 31, 192: 18}, with_prompt=True),
    ),
]
Compared = tuple[Server, Figure, Estimate]


def planned(server: Server) -> list[PlannedWorker]:
    leave_this_machines_device()
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, server.variables):
        Path(folder, "config.json").write_text(json.dumps(MODELS[server.model]))
        engine_args, _ = read_serve_flags([folder, "--skip-tokenizer-init", *server.flags.split()])
        start = plan_start(engine_args, CardModel(server.card, CARD_GIB[server.card] << 30))
    assert not start.lack, start.lack
    return start.workers


def compared(server: Server, figures: Sequence[Figure]) -> list[Compared]:
    workers = planned(server)
    return [(server, figure, estimate(workers, figure.load)) for figure in figures]


def _estimated(figure: Figure, made: Estimate, calibration: Calibration) -> float:
    speed = made.speed(calibration)
    by_kind = {
        "all": speed.tokens_per_second,
        "one stream": 1 / made.decode.seconds(calibration=calibration),
        "one stream with its prompt": speed.tokens_per_second / figure.load.concurrency,
    }
    return by_kind[figure.of]


def calibration() -> dict[str, Any]:
    return fit([each for server, figures in PUBLISHED for each in compared(server, figures)])


def _steps(first: float, last: float, step: float) -> list[float]:
    return [round(first + count * step, 8) for count in range(1 + round((last - first) / step))]


def fit(figures: Sequence[Compared]) -> dict[str, Any]:
    """Every other model calibrates, from the first on. The rest give the error."""
    models = list(dict.fromkeys(server.model for server, _, _ in figures))
    seen = [each for each in figures if each[0].model in models[::2]]

    def ratios(some: Sequence[Compared], calibration: Calibration) -> list[float]:
        return [figure.tokens_per_second / _estimated(figure, made, calibration) for _, figure, made in some]

    axes = (_steps(1, 1.8, 0.05), _steps(0.5e-6, 5e-6, 0.5e-6))
    grid = map(Calibration._make, product(*axes))
    best = min(grid, key=lambda each: sum(math.log(ratio) ** 2 for ratio in ratios(seen, each)))
    unseen = ratios([each for each in figures if each[0].model in models[1::2]], best)
    rows = [
        (
            server.model,
            server.card,
            str(figure.load),
            figure.tokens_per_second,
            round(_estimated(figure, made, best), 1),
        )
        for server, figure, made in figures
    ]
    errors = {"least": min(unseen), "median": statistics.median(unseen), "most": max(unseen)}
    return {
        **best._asdict(),
        **{name: round(value, 2) for name, value in errors.items()},
        "published and estimated": rows,
    }


GOALS = {
    "8b": (Server("Llama-3.1-8B", "gaudi3"), Step(128, 2048)),
    "70b": (Server("Llama-3.3-70B", "gaudi3", f"{_FP8} -tp 2"), Step(192, 4096)),
    "30b": (Server("Qwen3-30B-A3B-FP8", "gaudi3"), Step(1, 1024)),
}


def goal(name: str) -> dict[str, Any]:
    server, step = GOALS[name]
    return described(estimate_step(planned(server), step))


def described(made: StepEstimate) -> dict[str, Any]:
    cost = made.slowest
    return {
        "ms": round(1e3 * made.seconds(), 1),
        "limit_ms": round(1e3 * made.least_seconds, 1),
        "launches": cost.launches,
        "bound_by": cost.bound,
        "card_ms": {cause: round(1e3 * seconds, 1) for cause, seconds in sorted(cost.on_card().items()) if seconds},
    }
