import logging

import pytest
import torch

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


@pytest.mark.parametrize(("dtype", "is_kept"), [(torch.uint8, False), (torch.float16, True)])
def test_a_load_targets_type_is_no_cause_for_a_warning(dtype, is_kept):
    drop_untrue_lines()
    name = "vllm.model_executor.models.utils"
    message = "Attempted to load weight %s with dtype %s into parameter with dtype %s"
    record = logging.makeLogRecord({"name": name, "msg": message, "args": ("weight", torch.bfloat16, dtype)})
    assert bool(logging.getLogger(name).filter(record)) == is_kept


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
