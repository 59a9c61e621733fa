"""The estimate's constants must be those that its calibration gives."""

import pytest

from tests.support.processes import isolated
from vllm_gaudi.cli.plan.speed.rates import CALIBRATION, PUBLISHED_OVER_ESTIMATED


def calibrate():
    from benchmarks import estimates

    return estimates.calibration()


@pytest.mark.slow
def test_the_constants_and_the_printed_range_are_current():
    found = isolated("cpu", calibrate)
    assert {name: found[name] for name in CALIBRATION._fields} == CALIBRATION._asdict()
    assert (found["least"], found["most"]) == pytest.approx(PUBLISHED_OVER_ESTIMATED, rel=0.05)
