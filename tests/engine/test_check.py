import json

import pytest
import torch

from tests.support.devices import REAL_CARD, needs_standin
from tests.support.models import tiny
from tests.support.processes import Child


def run_check(*arguments):
    from vllm_gaudi.check.cli import main

    return main(["check", *arguments])


def check(device_type, *flags, env=None):
    flags = (tiny("llama")[0], "--dtype=float32", "--port=1", "--max-model-len=400", *flags)
    with Child(device_type, run_check, *flags, env=env) as child:
        return child.result(), child.log


@pytest.mark.parametrize("mode", ["--enforce-eager", pytest.param("--no-enforce-eager", marks=pytest.mark.slow)])
def test_a_sound_device_passes(device_type, mode):
    code, log = check(device_type, "--json", mode)
    report, _ = json.JSONDecoder().raw_decode(log[log.index('{\n  "ok"') :])
    statuses = {each["name"]: each["status"] for each in report["checks"]}
    # The stand-in poses as a bridge for torch 2.11, so beside another torch that one check must fail.
    misfit = device_type == "hpu" and not REAL_CARD and not torch.__version__.startswith("2.11.")
    assert [name for name, status in statuses.items() if status == "FAIL"] == ["torch"] * misfit, report
    assert (code, report["ok"]) == (int(misfit), not misfit)
    for name in ("prefix hits", "chunked prefill", "preemption", "sampling options", "compiles after warm-up"):
        assert statuses[name] == "ok"
    assert statuses["FusedSDPA"] == ("ok" if device_type == "hpu" else "skip")


@needs_standin
def test_a_broken_kernel_is_named_with_its_switch_and_the_first_wrong_token():
    env = {"STANDIN_BREAK": "sdpa", "STANDIN_FALLBACKS": "cumsum", "VLLM_SKIP_WARMUP": "1"}
    code, log = check("hpu", "--enforce-eager", env=env)
    rows = {line[:24].strip(): line[24:] for line in log.splitlines()}
    assert code == 1
    assert rows["FusedSDPA"].startswith("FAIL") and rows["fused rotary"].startswith("ok")
    assert "Set VLLM_GAUDI_FUSED_SDPA=0" in log
    assert "but the reference picks" in rows["mixed batch"]
    assert rows["compiles after warm-up"].startswith("FAIL")
    assert rows["CPU fallbacks"].split() == ["warn", "cumsum"]
