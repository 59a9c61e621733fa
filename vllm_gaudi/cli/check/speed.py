"""Prints the times of a load's steps beside their estimates, and again without each quick path that they take."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.cache.sparse.cache import SparseCache
from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.cli.check.processes import in_own_process
from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.cli.check.timing import DECODE, MIXED, Timing, time_steps
from vllm_gaudi.cli.load import Load, Step, seconds_of_a_round
from vllm_gaudi.cli.plan.card import CardModel
from vllm_gaudi.cli.plan.speed.estimate import estimate_step
from vllm_gaudi.cli.plan.speed.rates import PUBLISHED_OVER_ESTIMATED, RATES
from vllm_gaudi.cli.plan.speed.roofline import StepCost
from vllm_gaudi.cli.plan.speed_report import error_range
from vllm_gaudi.cli.plan.start import leave_this_machines_device, plan_start
from vllm_gaudi.cli.plan.worker import PlannedWorker
from vllm_gaudi.config.fused_kernels import FUSED_KERNELS
from vllm_gaudi.errors import StartupError

_CLEARLY_QUICKER = 0.9
_MOST_ROWS = 1024
Costs = dict[str, list[StepCost]]  # of some steps, on each stage


class Estimates(NamedTuple):
    usual: Costs
    without: dict[str, Costs]  # by the variable that turns a path off: the steps that this changes


def check_speed(engine_args: EngineArgs, load: Load) -> Iterator[Result]:
    """Unless the user sets them, the limits are those of the load."""
    if engine_args.max_model_len is None:
        engine_args.max_model_len = min(load.input + load.output, engine_args.create_model_config().max_model_len)
    engine_args.max_num_seqs = engine_args.max_num_seqs or min(load.concurrency, _MOST_ROWS)
    timing = in_own_process(time_steps, engine_args, load, {}, None)
    try:
        estimates = _estimates_for(engine_args, timing)
    except Exception as error:
        yield from _lines(timing, None)
        yield Result("estimate", "skip", " ".join(str(error).split()))
        return
    yield from _lines(timing, estimates.usual)
    for variable, costs in estimates.without.items():
        changed = {name: timing.steps[name] for name in costs}
        other = in_own_process(time_steps, engine_args, load, {variable: "0"}, changed)
        for name, seconds in other.seconds.items():
            is_quicker = sum(seconds) < _CLEARLY_QUICKER * sum(timing.seconds[name])
            advice = f"That is quicker here. Set {variable}=0 if such steps are common." if is_quicker else ""
            yield Result(
                name, "warn" if is_quicker else "ok", f"{_times(seconds, costs[name])}, with {variable}=0", advice
            )
    remark = " It is for compiled graphs, so not for --enforce-eager." if engine_args.enforce_eager else ""
    yield Result("estimate", "ok", error_range(PUBLISHED_OVER_ESTIMATED) + remark)


def _estimates_for(engine_args: EngineArgs, timing: Timing) -> Estimates:
    generation = next((name for name in RATES if (timing.generation or "").lower().startswith(name)), None)
    if generation is None:
        raise StartupError(f"there is none for {timing.generation or 'the CPU'}")
    return in_own_process(_estimate, engine_args, CardModel(generation, timing.total_bytes), timing.steps)


def _lines(timing: Timing, costs: Costs | None) -> Iterator[Result]:
    for name, step in timing.steps.items():
        yield Result(name, "ok", f"{_times(timing.seconds[name], costs[name] if costs else None)}, for {step}")

    def tokens_per_second(seconds: dict[str, list[float]]) -> str:
        rounds = (seconds_of_a_round(seconds[name], timing.schedule.in_flight) for name in (DECODE, MIXED))
        return f"{timing.schedule.speed(*rounds).tokens_per_second:,.0f}"

    detail = f"{tokens_per_second(timing.seconds)} by those times"
    if costs:
        estimated = {name: [cost.seconds() for cost in by_stage] for name, by_stage in costs.items()}
        detail += f"; the estimate is {tokens_per_second(estimated)}"
    yield Result("tokens a second", "ok", detail)


def _times(seconds: list[float], costs: list[StepCost] | None) -> str:
    measured = f"{1e3 * sum(seconds):,.1f} ms"
    return f"{measured} (estimate {1e3 * sum(cost.seconds() for cost in costs):,.1f})" if costs else measured


def _estimate(engine_args: EngineArgs, card: CardModel, steps: dict[str, Step]) -> Estimates:
    """It leaves this process on a planned card."""
    os.environ["VLLM_GAUDI_DEVICE"] = "cpu"
    leave_this_machines_device()

    def costs_on(workers: list[PlannedWorker]) -> Costs:
        return {name: estimate_step(workers, step).by_stage for name, step in steps.items()}

    start = plan_start(engine_args, card)
    if start.lack:
        raise StartupError(f"there is none, since the plan does not fit. {start.lack}")
    usual = costs_on(start.workers)
    without = {}
    for path in _paths_of(start.workers[0]):
        variable = FUSED_KERNELS[path].variable
        os.environ[variable] = "0"
        other = plan_start(engine_args, card)
        costs = {} if other.lack else costs_on(other.workers)
        del os.environ[variable]
        if changed := {name: cost for name, cost in costs.items() if cost != usual[name]}:
            without[variable] = changed
    return Estimates(usual, without)


def _paths_of(worker: PlannedWorker) -> list[str]:
    """Gives those that are on, and that this model can take."""
    specs = [layer.spec for layer in attention_layers(worker.model)]
    is_dense = not isinstance(worker.runner.cache, SparseCache)
    model = worker.model_config
    can_take = {
        "in_place_decode": is_dense,
        "shared_prefix": is_dense,
        "sortless_filter": True,
        "fp8_attention": is_dense and any(spec.fp8 for spec in specs),
        "expanded_latent": is_dense and any(spec.latent for spec in specs),
        "gathered_experts": model.is_moe,
        "moe_tuning": model.is_moe,
        "int4_moe": model.is_moe and model.quantization,
        "gathered_adapters": worker.lora_config,
        "in_place_state": state_layers(worker.model),
    }
    return [path for path, can in can_take.items() if can and getattr(worker.hardware.kernels, path)]
