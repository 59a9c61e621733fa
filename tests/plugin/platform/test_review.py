"""A start, `plan` and `check` name every obstacle at once, in the operator's words, and what they ignore."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.test_check import report_in, run_check
from tests.cli.test_plan import planned
from tests.plugin.platform.test_startup import refusal
from tests.support.devices import DEVICES, needs_standin
from tests.support.models import tiny
from tests.support.processes import Child, end, environment, isolated, session_members
from tests.support.server import BASE_FLAGS, Client, free_port, until

VARIABLES = {"VLLM_FULL_WARMUP": "maybe", "VLLM_BATCH_INVARIANT": "1", "VLLM_DEFRAG": "1"}
FLAGS = (
    "-tp 3 --enable-eplb --max_model_len 99999999 --moe-backend triton --kv-cache-dtype fp8_e5m2 --max-num-sqs 4 "
    "--enable-auto-tool-choice --tool-call-parser nope --chat-template /no/such.jinja --kv-offloading-size 1 -pp 2 "
    "--dtype float9 --kv-sharing-fast-prefill --weights-load_device=cpu"
)
OBSTACLES = [
    ("--dtype float9:", "bfloat16"),
    ("--max-num-sqs 4:", "write --max-num-seqs"),
    ("--chat-template:", "leave it out"),
    ("--tool-call-parser nope:", "hermes"),
    ("VLLM_FULL_WARMUP='maybe'", "write true or false"),
    ("--max-model-len 99999999:", "leave it out"),
    ("--enable-eplb:", "it out"),
    ("--tensor-parallel-size 3:", "divisible"),
    ("--kv-offloading-size 1.0 --pipeline-parallel-size 2:", "Leave one of them out"),
    ("--moe-backend triton:", "Leave it out"),
    ("VLLM_BATCH_INVARIANT=1:", "Leave it out"),
    ("--kv-cache-dtype fp8_e5m2:", "Pass fp8 or auto"),
]
NOTES = ["VLLM_DEFRAG=1: No effect", "--kv-sharing-fast-prefill: No effect", "--weights-load-device cpu: No effect"]


def of_a_start():
    log = refusal(FLAGS, VARIABLES)[1]
    notes, obstacles = log.partition("Ignored or changed:")[2].split("things stand in the way of a start:")
    obstacles, notes = (re.findall(r"] - (.*)", part) for part in (obstacles, notes))
    return obstacles, notes + re.findall(r"(--weights-load-device cpu:.*)", log)


def of_a_plan():
    report = planned(tiny("llama")[0], "--card", "gaudi3", *FLAGS.split(), env=VARIABLES)
    return report["obstacles"], report["notes"]


def of_a_check():
    with Child(DEVICES[0], run_check, tiny("llama")[0], "--json", *FLAGS.split(), env=VARIABLES) as child:
        assert child.result() == 1
        rows = [row for row in report_in(child.log)["checks"] if row["name"] == "settings"]
    return [[row["detail"] for row in rows if row["status"] == status] for status in ("FAIL", "warn")]


@pytest.mark.parametrize("review", [of_a_start, of_a_plan, of_a_check])
def test_one_pass_tells_all(review):
    obstacles, notes = review()
    assert len(obstacles) == len(OBSTACLES), obstacles
    for words, way_around in OBSTACLES:
        assert any(words in line and way_around in line for line in obstacles), (words, obstacles)
    assert [note.partition(";")[0] for note in notes] == NOTES


def refusal_and_what_is_left(folder):
    from vllm import EngineArgs

    flags = EngineArgs(model=folder, tensor_parallel_size=3, enable_dbo=True)
    with pytest.raises(ValueError, match="3 things") as refused:
        flags.create_engine_config()
    return str(refused.value), os.environ["VLLM_SKIP_WARMUP"], flags.tensor_parallel_size


def test_a_review_leaves_a_programs_variables_and_arguments_as_they_were():
    env = {"VLLM_SKIP_WARMUP": "perhaps"}
    message, variable, ranks = isolated(DEVICES[0], refusal_and_what_is_left, tiny("llama")[0], env=env)
    assert ("--enable-dbo: " in message, variable, ranks) == (True, "perhaps", 3)


def test_a_plan_refuses_too_few_visible_cards():
    report = planned(tiny("llama")[0], "--card", "gaudi3", "-tp", "2", env={"HABANA_VISIBLE_MODULES": "4"})
    assert "2 workers need a card each" in report["reason"]
    flags = "--card gaudi3 -tp 2 --distributed-executor-backend ray"
    assert planned(tiny("llama")[0], *flags.split(), env={"HABANA_VISIBLE_MODULES": "4"})["fits"]


def test_the_rust_front_end_is_one_obstacle():
    (obstacle,) = planned(tiny("llama")[0], "--card", "gaudi3", env={"VLLM_USE_RUST_FRONTEND": "1"})["obstacles"]
    assert "the Rust front end" in obstacle


def test_what_is_set_aside_makes_no_obstacle_of_its_own():
    flags = "--card gaudi3 -tp 6 --nnodes 2"
    (obstacle,) = planned(tiny("llama")[0], *flags.split())["obstacles"]
    assert obstacle.startswith("--tensor-parallel-size 6:")


@needs_standin
def test_a_script_for_lazy_mode_and_intels_fp8_serves_in_compile_mode(tmp_path):
    """It needs a process that has not imported the bridge."""
    folder, judge = tiny("llama")
    client = Client(port := free_port(), judge)
    nothing = {"mode": "QUANTIZE", "blocklist": {"names": ["proj"]}}  # so that transformers can judge the answers
    (tmp_path / "inc.json").write_text(json.dumps(nothing))
    variables = {"PT_HPU_LAZY_MODE": "1", "PT_HPU_ENABLE_LAZY_COLLECTIVES": "true", "VLLM_SKIP_WARMUP": "true"}
    env = {**os.environ, **environment("hpu", tmp_path), **variables, "QUANT_CONFIG": "inc.json"}
    flags = f"--host 127.0.0.1 --port {port} {BASE_FLAGS} --quantization inc --enforce-eager --disable-log-requests"
    command = [Path(sys.executable).with_name("vllm"), "serve", folder, *flags.split()]
    log = tmp_path / "log"
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        until(lambda: client.healthy() or process.poll() is not None)
        assert client.healthy(), log.read_text()[-4000:]
        client.assert_well()
        assert client.metric("vllm_gaudi:device_info", device="hpu") == 1
    finally:
        end(session_members(process.pid))
        process.wait()
    assert log.read_text().count("PT_HPU_LAZY_MODE=1 PT_HPU_ENABLE_LAZY_COLLECTIVES=true: No effect") == 1
    assert "enforce_eager=False" in log.read_text()
