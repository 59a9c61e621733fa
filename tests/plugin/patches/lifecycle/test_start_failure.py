"""What `vllm serve` prints when it cannot start."""

import contextlib
import socket

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER
from tests.support.quantized import rewritten
from tests.support.server import Server, run_vllm, until

TOO_LONG = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
SPAWNED = {**TOO_LONG, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
slow = pytest.mark.slow


def log_of(flags, env=(), model="gpt2", **options):
    with Server(
        DEVICES[0], f"--enforce-eager {flags}", model, {**EAGER["env"], **dict(env)}, wait=False, **options
    ) as server:
        until(lambda: not server.child.process.is_alive() or server.healthy(), 150)
        assert server.child.process.exitcode == 1, server.child.log[-2000:]
        return [line for line in server.child.log.splitlines() if not line.endswith("SystemExit: 1")]


def assert_short(log, cause):
    assert cause in log[-1]
    assert not [line for line in log if "Traceback" in line]


@pytest.mark.parametrize(
    ("flags", "env", "cause"),
    [
        pytest.param("--use-fp64-gumbel", {}, "does not support float64 sampling", id="ours, in the front end"),
        pytest.param("--max-num-seqs 1000", {}, "max_num_seqs (1000)", id="vLLM's, in the front end"),
        pytest.param("--enable-auto-tool-choice", {}, "--tool-call-parser", id="vLLM's, in the parser"),
        pytest.param("--kv-cache-memory-bytes 20000", {}, "raise that flag", id="vLLM's, in the engine"),
        pytest.param("--max-model-len 5000 -tp 2", TOO_LONG, "ends at 4096", id="ours, in two workers"),
        pytest.param("--max-model-len 5000", SPAWNED, "ends at 4096", marks=slow, id="spawned"),
        pytest.param("--max-model-len 5000 -tp 2", SPAWNED, "ends at 4096", marks=slow, id="two spawned workers"),
    ],
)
def test_a_refusal_is_the_last_line_and_has_no_traceback(flags, env, cause):
    assert_short(log_of(flags, env), cause)


def serve_with_an_engine_that_dies_once_it_is_ready(*arguments):
    from vllm.v1.engine.core import EngineCoreProc

    handshakes = EngineCoreProc._perform_handshakes

    @contextlib.contextmanager
    def then_die(*args, **kwargs):
        with handshakes(*args, **kwargs) as addresses:
            yield addresses
        raise RuntimeError("after the handshake")

    EngineCoreProc._perform_handshakes = then_die
    run_vllm(*arguments)


def test_an_engine_that_dies_before_the_first_call_ends_the_server():
    log = log_of("", command=serve_with_an_engine_that_dies_once_it_is_ready)
    assert [line for line in log if line.endswith("RuntimeError: after the handshake")]
    assert "EngineDeadError" in log[-1]


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_short(log_of(f"--port {port}"), f"Port {port} is in use")


def test_a_mistyped_folder_is_named(tmp_path):
    folder = str(tmp_path / "absent")
    assert_short(log_of("", model=(folder, None)), f"{folder}, or something else that the flags name, is neither")


def test_a_refusal_that_comes_through_ray_loses_the_workers_traceback():
    from ray.exceptions import RayTaskError

    from vllm_gaudi.errors import StartupError
    from vllm_gaudi.plugin.platform.start_failure import refusal_in

    wrapped = RayTaskError("load_model", "Traceback (most recent call last):", StartupError("No."))
    assert refusal_in(wrapped.as_instanceof_cause()) == "No."


def test_any_other_error_keeps_its_traceback_and_is_named_last():
    folder, judge = tiny("llama")
    broken = rewritten(folder, lambda tensors: tensors.update({"stray.weight": tensors["lm_head.weight"]}))
    log = log_of("", model=(broken, judge))
    assert "stray" in log[-1]
    assert [line for line in log if "Traceback" in line]
