"""Times a load's steps in a real engine, whose weights are made up."""

import copy
import os
import statistics
import time
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from vllm import LLMEngine
from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.cli.load import Load, Schedule, Step
from vllm_gaudi.cli.made_up_steps import admitted, most_requests, schedule_of
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.runner.runner import Runner

_UNTIMED_STEPS = 2  # which compile
_TIMED_STEPS = 5
DECODE = "decode step"
MIXED = "step with prompts"


class Timing(NamedTuple):
    schedule: Schedule
    steps: dict[str, Step]
    seconds: dict[str, list[float]]  # of each step, on each stage of a pipeline
    generation: str | None  # None on the CPU
    total_bytes: int


def steps_of(schedule: Schedule, shares_blocks: bool) -> dict[str, Step]:
    """Besides the load's own, there is one for each path that those would not take."""
    decode = schedule.decode
    steps = {DECODE: decode, MIXED: schedule.mixed, "step with top-p": decode._replace(top_p=0.9)}
    if decode.decodes > 1:
        steps["step of one request"] = decode._replace(decodes=1)
        if shares_blocks:
            steps["step on one prefix"] = decode._replace(shared=schedule.load.input)
    return steps


def time_steps(engine_args: EngineArgs, load: Load, variables: dict[str, str], only: dict[str, Step] | None) -> Timing:
    """It changes this process's environment."""
    os.environ.update(variables, VLLM_SKIP_WARMUP="1", VLLM_FULL_WARMUP="0", VLLM_GAUDI_QUICK_WARMUP="0")
    engine_args = copy.copy(engine_args)
    engine_args.load_format = "dummy"
    engine_args.model_loader_extra_config = {}
    engine_args.worker_extension_cls = f"{__name__}.{TimedWorker.__name__}"
    engine = LLMEngine.from_engine_args(engine_args)
    try:
        config = engine.vllm_config
        parallel = config.parallel_config
        generation, total_bytes, requests = engine.collective_rpc("describe", args=(load.input, load.output))[0]
        schedule = schedule_of(config, load, requests)
        steps = only or steps_of(schedule, bool(config.cache_config.enable_prefix_caching))
        by_rank = {name: engine.collective_rpc("time_step", args=(list(step),)) for name, step in steps.items()}
    finally:
        engine.engine_core.shutdown()
    seconds = {name: each[:: parallel.tensor_parallel_size] for name, each in by_rank.items()}
    return Timing(schedule, steps, seconds, generation, total_bytes)


class TimedWorker:
    """vLLM mixes this into the worker's class."""

    runner: Runner
    hardware: Device

    def describe(self, input_tokens: int, output_tokens: int) -> tuple[str | None, int, int]:
        generation = self.hardware.generation if isinstance(self.hardware, Card) else None
        return generation, self.hardware.memory()[1], most_requests(self.runner, Load(input_tokens, output_tokens))

    def time_step(self, step: Sequence) -> float:
        """Each is launched before the last is read, as in serving."""
        runner = self.runner
        read_at = []
        with runner.monitor.planned_compiles(), admitted(runner, Step(*step)) as plan:
            runner.execute_model(plan)
            read_last = runner.sample_tokens()
            for _ in range(_UNTIMED_STEPS + _TIMED_STEPS):
                runner.execute_model(plan)
                read_next = runner.sample_tokens()
                read_last()
                read_at.append(time.perf_counter())
                read_last = read_next
            read_last()
        timed = read_at[_UNTIMED_STEPS - 1 :]
        return statistics.median(later - earlier for earlier, later in pairwise(timed))
