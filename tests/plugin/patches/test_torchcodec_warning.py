"""That it comes early enough is seen in test_start_failure.py, where a refusal's log has no traceback."""

import logging

import pytest

from vllm_gaudi.plugin.patches import torchcodec_warning


@pytest.mark.parametrize(
    ("error", "is_kept"),
    [
        (ModuleNotFoundError(name="torchcodec"), False),
        (ModuleNotFoundError(name="another_package"), True),
        (RuntimeError("torchcodec is installed, but FFmpeg is not"), True),
    ],
)
def test_only_the_warning_about_an_absent_torchcodec_is_dropped(error, is_kept):
    torchcodec_warning.apply()
    record = logging.makeLogRecord({"exc_info": (type(error), error, None)})
    assert bool(logging.getLogger("vllm.utils.import_utils").filter(record)) == is_kept
