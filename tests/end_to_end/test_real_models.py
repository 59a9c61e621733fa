"""Published models, started the way the README says, in processes that share nothing with the tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.support.devices import DEVICES, REAL_CARD, ROOT, STANDIN
from tests.support.models import SMOL, pretrained
from tests.support.probe import PROBE
from tests.support.processes import end, session_members
from tests.support.server import Client, free_port, until

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
LIMITS = "--dtype float32 --max-model-len 256 --max-num-seqs 2 --max-num-batched-tokens 64"
BIN = Path(sys.executable).parent


def environment(device_type, scratch):
    paths = [ROOT, STANDIN] if device_type == "hpu" and not REAL_CARD else [ROOT]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(scratch)}
    return {**env, "VLLM_SERVER_DEV_MODE": "1", "STANDIN_MEMORY_GIB": "10"}


@contextlib.contextmanager
def make_serve(device_type, model, scratch):
    port, log = free_port(), scratch / "log"
    flags = f"--port {port} {LIMITS} --num-gpu-blocks-override 8 --worker-extension-cls {PROBE}"
    flags += " --device hpu" * (device_type == "hpu")
    command = ["make", "serve", f"VENV={BIN.parent}", "INSTALLED=", f"MODEL={model}", f"ARGS={flags}"]
    with log.open("w") as file:
        env = environment(device_type, scratch)
        process = subprocess.Popen(command, cwd=ROOT, env=env, stdout=file, stderr=file, start_new_session=True)
    try:
        client = Client(port)
        until(lambda: client.healthy() or process.poll() is not None, 800)
        assert client.healthy(), log.read_text()[-4000:]
        assert log.read_text().count("serves on the CPU") == (device_type == "cpu")
        yield client
    finally:
        end(session_members(process.pid))
        process.wait()


@pytest.mark.parametrize("model", [SMOL, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_a_streamed_chat_has_transformers_greedy_tokens(device_type, model, tmp_path):
    with make_serve(device_type, model, tmp_path) as server:
        before = server.ask_workers("compiled")
        stream = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
            stream=True,
            extra_body={"return_token_ids": True},
        )
        chunks = list(stream)
        assert server.ask_workers("compiled") == before
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    output = [token for chunk in chunks for token in getattr(chunk.choices[0], "token_ids", None) or ()]
    pretrained(model).assert_greedy(chunks[0].prompt_token_ids, output)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--format fp8", "--format w4a16 --group-size 64"])
def test_the_quantizing_example_gives_a_model_that_answers(flags, tmp_path):
    folder = tmp_path / "model"
    subprocess.run([sys.executable, ROOT / "examples" / "quantize.py", SMOL, folder, *flags.split()], check=True)
    with make_serve(DEVICES[-1], folder, tmp_path) as server:
        before = server.ask_workers("compiled")
        answer = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
            model=str(folder),
            messages=[{"role": "user", "content": "What is the capital of France?"}],
            temperature=0,
            max_tokens=16,
        )
        assert server.ask_workers("compiled") == before
    assert "Paris" in answer.choices[0].message.content


def test_the_ops_example_needs_no_vllm(tmp_path):
    script = "import runpy, sys; sys.modules['vllm'] = None; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    command = [sys.executable, "-c", script, ROOT / "examples" / "decode_loop.py", "--device", DEVICES[-1], "--ids"]
    done = subprocess.run(command, env=environment(DEVICES[-1], tmp_path), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    prompt, output = ([*map(int, line.split())] for line in done.stdout.splitlines()[-2:])
    pretrained(SMOL).assert_greedy(prompt, output, 12)
