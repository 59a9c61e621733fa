"""Defines what a rule is, and the class on which the rules rest."""

from typing import Any

from typing_extensions import override
from vllm.config import VllmConfig
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.outputs import ModelRunnerOutput

from vllm_gaudi.plugin.compat import vllm_version


class GaudiScheduler(Scheduler):
    finished_steps = 0

    def most_running(self) -> int:
        """Says how many requests may be running once the next step is planned. Each rule can only lower it."""
        return self.scheduler_config.max_num_seqs

    @override
    def update_from_output(self, plan: SchedulerOutput, output: ModelRunnerOutput) -> dict[int, EngineCoreOutputs]:
        self.finished_steps += plan.total_num_scheduled_tokens > 0
        return super().update_from_output(plan, output)


class Rule(GaudiScheduler):
    """It overrides some of the scheduler's methods, and calls the next rule's through `super`."""

    @staticmethod
    def is_needed(config: VllmConfig) -> bool:
        raise NotImplementedError


class AdmissionRule(Rule):
    """It is a rule that overrides `most_running`."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._vllms_limit: int = getattr(self, vllm_version.admission_limit)

    @override
    def schedule(self, throttle_prefills: bool = False) -> SchedulerOutput:
        setattr(self, vllm_version.admission_limit, min(self._vllms_limit, self.most_running()))
        return super().schedule(throttle_prefills)
