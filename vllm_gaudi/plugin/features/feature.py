"""Defines what a feature is to the worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.tokens import TokenSource
from vllm_gaudi.sampling.sampler import LogitsAt, logits_of
from vllm_gaudi.step.buckets import Limits
from vllm_gaudi.step.context import ModelScope
from vllm_gaudi.step.head import Head
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.shapes import Shape
from vllm_gaudi.step.types import Hidden, Request

STEP_FLAGS = "Lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"


class Setup(NamedTuple):
    """Holds what there is once the weights are loaded."""

    config: VllmConfig
    settings: Settings
    compiler: Compiler
    model_scope: ModelScope
    model: nn.Module
    draft_model: nn.Module | None


class OtherStack(NamedTuple):
    """It is layers beside the model's own that want the zero-residual wrapper."""

    first_layers: list[nn.Module]
    run: Callable[[Hidden], Tensor]  # gives their final states for a step that the model has run


@dataclass
class Assembly:
    """Holds the pieces of the runner. Each feature may add parts, or replace the model, the tokens or the head."""

    cache: Cache
    model: CompiledModel
    tokens: TokenSource
    head: Head | None = None
    parts: list[Part] = field(default_factory=list)
    other_stacks: list[OtherStack] = field(default_factory=list)
    around_logits: Callable[[LogitsAt], LogitsAt] | None = None  # to be set before the head is made

    def logits_at(self) -> LogitsAt:
        plain = logits_of(self.model.module.compute_logits)
        return self.around_logits(plain) if self.around_logits else plain


class Feature:
    """The methods are in the order that the worker calls them. A feature that is off is never made."""

    # For the message of a card that runs out of memory in `__init__`.
    doing = "setting up the runner"
    memory_advice = STEP_FLAGS

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        raise NotImplementedError

    def __init__(self, setup: Setup) -> None:
        """It may refuse the model, or change its layers, none of which is compiled yet."""
        self.setup = setup

    def widen(self, limits: Limits) -> Limits:
        """Gives the sizes of a step with this feature."""
        return limits

    def build(self, assembly: Assembly) -> None:
        """The cache exists, and the model's layers are compiled."""

    def after_warm_up(self, runner: Runner, shape: Shape) -> None:
        """The shape is a small one that has been warmed up, and has samples."""

    def before_step(self, scheduled: SchedulerOutput) -> None:
        """This comes before the runner hears of the step, even if that is empty."""

    def attach(self, request: Request, arrival: Arrival) -> Request:
        """Gives the request with what this feature's parts need of it, as `request.with_attached` does.

        An error here would end the engine. So the front end checks each value first, and it drops `extra_args`.
        """
        return request
