"""Runs a load's steps on the workers of a planned start."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.cache.sparse.layer import SparseAttention
from vllm_gaudi.cli.load import Load, Schedule, Speed, Step, seconds_of_a_round
from vllm_gaudi.cli.made_up_steps import admitted, most_requests, schedule_of
from vllm_gaudi.cli.plan.speed.rates import CALIBRATION, RATES, Calibration
from vllm_gaudi.cli.plan.speed.recorder import Launch, Recorder
from vllm_gaudi.cli.plan.speed.roofline import StepCost, cost_of
from vllm_gaudi.cli.plan.speed.warmup_time import warmup_seconds
from vllm_gaudi.cli.plan.worker import PlannedWorker


class StepEstimate(NamedTuple):
    step: Step
    by_stage: list[StepCost]
    least_seconds: float  # to read the weights that it uses and its decodes' cache once; not calibrated

    @property
    def slowest(self) -> StepCost:
        return max(self.by_stage, key=StepCost.seconds)

    def seconds(self, in_flight: int = 1, calibration: Calibration = CALIBRATION) -> float:
        return seconds_of_a_round([cost.seconds(calibration) for cost in self.by_stage], in_flight)


@dataclass(frozen=True)
class Estimate:
    schedule: Schedule
    decode: StepEstimate
    mixed: StepEstimate

    def speed(self, calibration: Calibration = CALIBRATION) -> Speed:
        in_flight = self.schedule.in_flight
        return self.schedule.speed(*(step.seconds(in_flight, calibration) for step in (self.decode, self.mixed)))


def estimate(workers: Sequence[PlannedWorker], load: Load) -> Estimate:
    schedule = schedule_of(workers[0].vllm_config, load, most_requests(workers[0].runner, load))
    return Estimate(schedule, estimate_step(workers, schedule.decode), estimate_step(workers, schedule.mixed))


def estimate_step(workers: Sequence[PlannedWorker], step: Step) -> StepEstimate:
    card = RATES[workers[0].hardware.generation]
    costs = []
    least_bytes = 0
    for worker in workers:
        launches = launches_of(worker, step)
        ranks = worker.parallel_config.tensor_parallel_size
        delayed = bool(worker.scheduler_config.async_scheduling)
        costs.append(cost_of(launches, card, ranks, step.decodes + step.prompts, delayed))
        least_bytes += _weight_bytes(worker, launches) + _cache_bytes(worker, step)
    return StepEstimate(step, costs, least_bytes / card.memory)


def launches_of(worker: PlannedWorker, step: Step) -> list[Launch]:
    runner = worker.runner
    with worker.at_work(), admitted(runner, step) as plan, Recorder().recording() as launches:
        runner.execute_model(plan)
        runner.sample_tokens()
    return launches


def _weight_bytes(worker: PlannedWorker, launches: Sequence[Launch]) -> int:
    pool = {id(tensor.untyped_storage()) for layer in attention_layers(worker.model) for tensor in layer.tensors()}
    reads = (read for launch in launches for op in launch.ops for read in op.reads)
    lasting = {(read.storage, read.offset): read.size for read in reads if not read.maker and read.storage not in pool}
    return sum(lasting.values())


def _cache_bytes(worker: PlannedWorker, step: Step) -> int:
    total = 0
    for layer in attention_layers(worker.model):
        if isinstance(layer, SparseAttention):
            index_bytes = layer.block_bytes(step.history) - layer.spec.block_bytes(step.history)
            total += step.decodes * (index_bytes + layer.spec.block_bytes(min(step.history, layer.opaque.chosen)))
            continue
        reach = layer.spec.rule.window or layer.spec.rule.chunk
        tokens = step.decodes * min(step.history, reach) if reach else step.decodes * (step.history - step.shared)
        total += layer.spec.block_bytes(tokens if reach else tokens + step.shared)
    return total


def warmup_minutes(workers: Sequence[PlannedWorker]) -> float:
    """The ranks warm up at the same time."""
    seconds = [0.0]
    for worker in workers:
        if not worker.settings.skip_warmup:
            with worker.at_work():
                seconds.append(warmup_seconds(worker.runner, worker.settings.quick_warmup))
    return max(seconds) / 60
