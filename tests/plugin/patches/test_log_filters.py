import logging

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.processes import Child
from vllm_gaudi.plugin.patches.log_filters import drop_untrue_lines


def make_config(folder):
    from vllm import EngineArgs

    EngineArgs(folder).create_engine_config()


def test_the_log_does_not_blame_the_user():
    with Child(DEVICES[0], make_config, tiny("llama")[0]) as child:
        child.result()
        assert "Asynchronous scheduling" in child.log or "Chunked prefill" in child.log
        assert "Inductor" not in child.log


@pytest.mark.parametrize(
    ("error", "is_kept"),
    [
        (ModuleNotFoundError(name="torchcodec"), False),
        (ModuleNotFoundError(name="another_package"), True),
        (OSError("torchcodec is installed, but FFmpeg is not"), True),
    ],
)
def test_only_the_warning_about_an_absent_torchcodec_is_dropped(error, is_kept):
    drop_untrue_lines()
    record = logging.makeLogRecord({"name": "vllm.utils.import_utils", "args": ("torchcodec.decoders", error)})
    assert bool(logging.getLogger("vllm.utils.import_utils").filter(record)) == is_kept
