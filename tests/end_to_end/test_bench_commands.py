"""vLLM's own benchmark commands run, and take --device. Their timings are not judged."""

import json

import pytest

from tests.support.models import tiny
from tests.support.processes import Child
from tests.support.server import BASE_FLAGS, run_vllm


@pytest.mark.parametrize(
    ("command", "counted"),
    [
        ("latency --batch-size 2 --num-iters-warmup 0 --num-iters 3", lambda result: len(result["latencies"])),
        pytest.param("throughput --num-prompts 3", lambda result: result["num_requests"], marks=pytest.mark.slow),
    ],
    ids=["latency", "throughput"],
)
def test_vllm_bench(device_type, command, counted, tmp_path):
    flags = f"--device {device_type} {BASE_FLAGS} --enforce-eager --output-json {tmp_path / 'result'}"
    sizes = "--input-len 8 --output-len 4" if "latency" in command else "--random-input-len 8 --random-output-len 4"
    folder, _ = tiny("llama", vocab_size=10_000)  # the ids that `latency` draws
    arguments = ["bench", *f"{command} {flags} {sizes}".split(), "--model", folder]
    env = {"VLLM_GAUDI_DEVICE": "auto", "VLLM_SKIP_WARMUP": "1"}
    with Child(device_type, run_vllm, *arguments, env=env) as child:
        child.result()
        assert f"Running on {device_type}" in child.log
    assert counted(json.loads((tmp_path / "result").read_text())) == 3
