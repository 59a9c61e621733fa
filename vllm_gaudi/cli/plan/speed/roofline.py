"""Turns a step's launches into time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from vllm_gaudi.cli.plan.speed import rates
from vllm_gaudi.cli.plan.speed.rates import CALIBRATION, Calibration, Rates
from vllm_gaudi.cli.plan.speed.recorder import Launch, Op

MEMORY = "memory bandwidth"
MATRIX = "the matrix engines"
VECTOR = "the vector engines"
LINKS = "the links between cards"
KERNELS = "the number of kernels"
EXPERTS = "the expert kernel's fixed cost"
HOST = "the host"


class Kernel(NamedTuple):
    ops: list[Op]
    moved: int  # bytes to and from the memory


class EngineSeconds(NamedTuple):
    """Holds a kernel's times by the rates. It takes the longest, once they are calibrated."""

    memory: float = 0
    products: float = 0  # at the best rate that has been measured
    vector: float = 0
    links: float = 0

    def slowest(self, calibration: Calibration) -> tuple[float, str]:
        return max(
            (self.memory * calibration.slowdown, MEMORY),
            (self.products, MATRIX),
            (self.vector * calibration.slowdown, VECTOR),
            (self.links * calibration.slowdown, LINKS),
        )


@dataclass(frozen=True)
class StepCost:
    """Holds a step's times, by what causes them. None is calibrated yet."""

    kernels: Counter[EngineSeconds]
    collectives: int
    held_experts: float  # in all calls of the fused kernel; more if that is not tuned
    launches: int
    requests: int
    delayed: bool  # whether the host works on the next step meanwhile

    def on_card(self, calibration: Calibration = CALIBRATION) -> dict[str, float]:
        seconds = dict.fromkeys((MEMORY, MATRIX, VECTOR), 0.0)
        seconds[LINKS] = self.collectives * rates.COLLECTIVE_SECONDS
        seconds[KERNELS] = (self.kernels.total() - self.collectives) * rates.KERNEL_SECONDS
        seconds[EXPERTS] = self.held_experts * calibration.expert_seconds
        for kernel, count in self.kernels.items():
            longest, cause = kernel.slowest(calibration)
            seconds[cause] += count * longest
        return seconds

    def seconds(self, calibration: Calibration = CALIBRATION) -> float:
        card = sum(self.on_card(calibration).values())
        launching = self.launches * rates.LAUNCH_SECONDS
        scheduling = rates.STEP_SECONDS + self.requests * rates.REQUEST_SECONDS
        return max(card, launching + scheduling) if self.delayed else max(card, launching) + scheduling

    @property
    def bound(self) -> str:
        on_card = self.on_card()
        return HOST if self.seconds() > sum(on_card.values()) else max(on_card, key=on_card.__getitem__)


def cost_of(launches: Sequence[Launch], card: Rates, ranks: int, requests: int, delayed: bool) -> StepCost:
    kernels: Counter[EngineSeconds] = Counter()
    collectives = 0
    held_experts = 0.0
    for kernel in kernels_of(launches, card):
        first = kernel.ops[0]
        if first.sent:  # each rank sends a share to each other one, and then its sum
            kernels[EngineSeconds(links=2 * first.sent / ranks / card.link)] += 1
            collectives += 1
        else:
            kernels[EngineSeconds(*(first.slowdown * each for each in _engine_seconds(kernel, card)))] += 1
            held_experts += first.held_experts * first.slowdown
    return StepCost(kernels, collectives, held_experts, len(launches), requests, delayed)


def _engine_seconds(kernel: Kernel, card: Rates) -> EngineSeconds:
    products = [product for op in kernel.ops for product in op.products]
    return EngineSeconds(
        memory=kernel.moved / card.memory,
        products=sum(2 * prod(sizes) / card.flops[dtype] for *sizes, dtype in products),
        vector=sum(op.lanes for op in kernel.ops) / card.lanes,
    )


def kernels_of(launches: Sequence[Launch], card: Rates) -> Iterator[Kernel]:
    """What passes between kernels goes through the memory, unless it is small and stays within its launch."""
    fused = [ops for launch in launches for ops in _fuse(launch.ops)]
    kernel_of = {op: number for number, ops in enumerate(fused) for op in ops}
    launch_of = {op: launch for launch in launches for op in launch.ops}

    def is_in_memory(maker: Op | None, reader: Op) -> bool:
        if maker is None or launch_of[maker] is not launch_of[reader]:
            return True
        return kernel_of[maker] != kernel_of[reader] and maker.written > card.on_chip

    stored = {read.maker for op in kernel_of for read in op.reads if is_in_memory(read.maker, op)}
    for ops in fused:
        loaded = {
            (read.maker, read.storage, read.offset): read.size
            for op in ops
            for read in op.reads
            if is_in_memory(read.maker, op)
        }
        yield Kernel(ops, sum(loaded.values()) + sum(op.written for op in ops if op.lasts or op in stored))


def _fuse(ops: Sequence[Op]) -> list[list[Op]]:
    """A vector op joins the last kernel that it depends on, if that is made of vector ops and has not been ended.

    It takes along any other such kernel that it depends on, unless a further kernel has read that one.
    """
    kernels: list[list[Op]] = []
    place_of: dict[Op | None, int] = {}
    have_been_read: set[int] = set()
    for op in ops:
        sources = {place_of[read.maker] for read in op.reads if read.maker in place_of}
        joinable = {source for source in sources if op.fuses and not kernels[source][-1].ends_kernel}
        place = max(sources, default=-1)
        if place not in joinable:
            place = len(kernels)
            kernels.append([])
        for source in joinable - have_been_read - {place}:
            place_of.update(dict.fromkeys(kernels[source], place))
            kernels[place][:0] = kernels[source]
            kernels[source] = []
        have_been_read |= sources - {place}
        kernels[place].append(op)
        place_of[op] = place
    return list(filter(None, kernels))
