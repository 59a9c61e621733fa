"""Gives each token a rotary position on each of three axes, as Qwen's vision models have."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.part import Part, StepReader, StepWriter
from vllm_gaudi.step.types import Request

AXIS_POSITIONS_INPUT = "axis_positions"  # [tokens, 3]


class RequestShifts(NamedTuple):
    shifts: np.ndarray  # [3, prompt + 1]; the last holds for all later tokens


class AxisShifts(NamedTuple):
    """Holds what each token's rotary positions are beyond its plain one."""

    time: Column
    height: Column
    width: Column


AXIS_SHIFTS = Section(AxisShifts)


class AxisPositions(Part):
    sections = (AXIS_SHIFTS,)
    step_inputs = (AXIS_POSITIONS_INPUT,)

    def __init__(self, max_rows: int) -> None:
        self._after_prompt = np.zeros((3, max_rows), np.int32)

    def admit(self, row: int, request: Request) -> None:
        attached = request.attached(RequestShifts)
        self._after_prompt[:, row] = attached.shifts[:, -1] if attached else 0

    def write(self, step: StepWriter) -> None:
        shifts = self._after_prompt[:, step.batch.rows()]
        for run in step.prompt_runs:
            if attached := step.requests[run.row].attached(RequestShifts):
                own = attached.shifts[:, run.start : run.end]
                shifts[:, run.first_token : run.first_token + own.shape[1]] = own
        step.records[AXIS_SHIFTS] = AxisShifts(*shifts)

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        shifts = torch.stack(tuple(step.read(AXIS_SHIFTS)), dim=1)
        return {AXIS_POSITIONS_INPUT: step.positions[:, None] + shifts}
