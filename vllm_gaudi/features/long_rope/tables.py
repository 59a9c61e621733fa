"""Says for each token which of the two tables it reads. They lie in one tensor, the short one first."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from vllm_gaudi.step.context import step_input
from vllm_gaudi.step.layout import Column, Section
from vllm_gaudi.step.part import Part, StepReader, StepWriter
from vllm_gaudi.step.types import Request

FIRST_ROWS_INPUT = "first_rotary_rows"  # [tokens]


class FirstRows(NamedTuple):
    rows: Column  # at which each token's table begins


FIRST_ROWS = Section(FirstRows)


class TableChoice(Part):
    sections = (FIRST_ROWS,)
    step_inputs = (FIRST_ROWS_INPUT,)

    def __init__(self, short_length: int, max_rows: int) -> None:
        self._short_length = short_length
        self._by_row = np.zeros(max_rows, np.int32)

    def admit(self, row: int, request: Request) -> None:
        is_long = len(request.token_ids) > self._short_length
        self._by_row[row] = self._short_length if is_long else 0

    def write(self, step: StepWriter) -> None:
        step.records[FIRST_ROWS] = FirstRows(self._by_row[step.batch.rows()])

    def inputs(self, step: StepReader) -> dict[str, Tensor]:
        return {FIRST_ROWS_INPUT: step.read(FIRST_ROWS).rows.long()}


def table_rows(positions: Tensor) -> Tensor:
    """Gives each token's row in the tensor of both tables. It is traced."""
    return positions + step_input(FIRST_ROWS_INPUT)
