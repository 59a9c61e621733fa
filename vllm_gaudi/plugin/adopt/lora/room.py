"""Collects the room that is made for adapters, and where their modules go."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.lora.adapter import Target, Targets
from vllm_gaudi.features.lora.linear import LowRank, Pair, SlotSpace
from vllm_gaudi.weights.share import Span

Modules = Mapping[str, Mapping[int, Sequence[Span]]]  # by a checkpoint's name for each, as in `Target.outputs`


@dataclass
class Room:
    space: SlotSpace
    only: Collection[str] | None  # the modules that may take an adapter, as vLLM or a checkpoint calls them
    most_tokens: int  # in a step
    compiler: Compiler
    targets: Targets = field(default_factory=Targets)
    low_ranks: list[LowRank] = field(default_factory=list)

    def is_wanted(self, *names: str) -> bool:
        return self.only is None or any(name.rpartition(".")[2] in self.only for name in names)

    def add(
        self,
        low_rank: LowRank,
        inputs: Span,
        modules: Modules,
        projections: int = 1,
        prepare: Callable[[Pair], Pair] | None = None,
    ) -> None:
        for module, outputs in modules.items():
            self.targets.linear[module] = Target(len(self.low_ranks), inputs, outputs, projections, prepare)
        self.low_ranks.append(low_rank)
