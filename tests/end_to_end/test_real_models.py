"""Published models, started the way the README says, in processes that share nothing with the tests."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import torch

from tests.support.devices import DEVICES, REAL_CARD, ROOT, STANDIN
from tests.support.models import SMOL, pretrained
from tests.support.probe import PROBE
from tests.support.processes import end, session_members
from tests.support.server import Client, free_port, together, until
from tests.support.vision import VisionJudge, openai_message

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUERY = "How many people live in Berlin?"
DOCUMENTS = ["Berlin has about 3.7 million inhabitants.", "Bread.", "The museums of Berlin are well known. " * 20]
LIMITS = "--dtype float32 --max-model-len 256 --max-num-seqs 2 --max-num-batched-tokens 64"
BIN = Path(sys.executable).parent


def environment(device_type, scratch):
    paths = [ROOT, STANDIN] if device_type == "hpu" and not REAL_CARD else [ROOT]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "VLLM_CACHE_ROOT": str(scratch)}
    return {**env, "VLLM_SERVER_DEV_MODE": "1", "STANDIN_MEMORY_GIB": "10"}


@contextlib.contextmanager
def make_serve(device_type, model, scratch, limits=f"{LIMITS} --num-gpu-blocks-override 8"):
    port, log = free_port(), scratch / "log"
    flags = f"--port {port} {limits} --worker-extension-cls {PROBE}"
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


def downloaded(model):
    """The folder of the very files that the reference reads."""
    from transformers import AutoTokenizer
    from transformers.utils import cached_file

    pretrained(model)
    AutoTokenizer.from_pretrained(model)
    return str(Path(cached_file(model, "config.json")).parent)


@pytest.mark.parametrize("model", [SMOL, pytest.param(GRANITE, marks=pytest.mark.slow)])
def test_a_streamed_chat_has_transformers_greedy_tokens(device_type, model, tmp_path):
    folder = downloaded(model)
    with make_serve(device_type, folder, tmp_path) as server:
        before = server.ask_workers("compiled")
        stream = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions.create(
            model=folder,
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
def test_embeddings_match_sentence_transformers(device_type, tmp_path):
    from sentence_transformers import SentenceTransformer

    expected = SentenceTransformer(EMBEDDER, device="cpu").encode([QUERY, *DOCUMENTS], convert_to_tensor=True)
    with make_serve(device_type, EMBEDDER, tmp_path, "--dtype float32 --max-num-batched-tokens 512") as server:
        before = server.ask_workers("compiled")
        embeddings = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").embeddings
        for bad in (["word " * 300], [[5, 10**6]], [[-1]], [[]]):
            with pytest.raises(openai.BadRequestError):
                embeddings.create(model=EMBEDDER, input=bad)
        created = embeddings.create(model=EMBEDDER, input=[QUERY, *DOCUMENTS])
        pooled = server.http.post("/pooling", json={"input": QUERY}).json()
        scored = server.http.post("/score", json={"text_1": QUERY, "text_2": DOCUMENTS}).json()
        assert server.ask_workers("compiled") == before
    assert_close([each.embedding for each in created.data], expected)
    assert_close(pooled["data"][0]["data"], expected[0])
    assert_close([each["score"] for each in scored["data"]], expected[1:] @ expected[0])


@pytest.mark.slow
def test_a_reranker_matches_sentence_transformers(device_type, tmp_path):
    from sentence_transformers import CrossEncoder

    reference = CrossEncoder(RERANKER, device="cpu")
    expected = reference.predict([(QUERY, document) for document in DOCUMENTS], convert_to_tensor=True)
    with make_serve(device_type, RERANKER, tmp_path, "--dtype float32 --max-num-batched-tokens 512") as server:
        before = server.ask_workers("compiled")
        ranked = server.http.post("/rerank", json={"query": QUERY, "documents": DOCUMENTS}).json()["results"]
        scored = server.http.post("/score", json={"text_1": QUERY, "text_2": DOCUMENTS}).json()
        classified = server.http.post("/classify", json={"input": QUERY}).json()
        assert server.ask_workers("compiled") == before
    assert [each["index"] for each in ranked] == expected.argsort(descending=True).tolist()
    assert_close([each["relevance_score"] for each in ranked], expected.sort(descending=True).values)
    assert_close([each["score"] for each in scored["data"]], expected)
    alone = reference.model(**reference.tokenizer(QUERY, return_tensors="pt")).logits[0]
    assert_close(classified["data"][0]["probs"], alone.detach())


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_photographs_give_transformers_greedy_tokens(device_type, tmp_path):
    """They come with scikit-learn. Each is cut into four tiles and an overview."""
    from PIL import Image
    from sklearn.datasets import load_sample_image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    flags = "--dtype float32 --max-model-len 512 --max-num-seqs 2 --max-num-batched-tokens 128"
    flags += " --num-gpu-blocks-override 12 --mm-processor-kwargs.size.longest_edge=1024"
    prompts = [(Image.fromarray(load_sample_image(name)), "What is this?") for name in ("flower.jpg", "china.jpg")]
    with make_serve(device_type, SMOL_VLM, tmp_path, flags) as server:
        before = server.ask_workers("compiled")
        chat = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none").chat.completions
        options = {"model": SMOL_VLM, "temperature": 0, "max_tokens": 16, "extra_body": {"return_token_ids": True}}
        answers = together(lambda parts: chat.create(messages=openai_message(*parts), **options), prompts)
        assert server.ask_workers("compiled") == before
    model = AutoModelForImageTextToText.from_pretrained(SMOL_VLM, dtype=torch.float32)
    judge = VisionJudge(model, AutoProcessor.from_pretrained(SMOL_VLM), size={"longest_edge": 1024})
    for parts, answer in zip(prompts, answers, strict=True):
        print(answer.choices[0].message.content)
        seeing = judge.seeing(parts)
        assert answer.prompt_token_ids == seeing.inputs["input_ids"][0].tolist()
        seeing.assert_greedy(answer.prompt_token_ids, answer.choices[0].token_ids)
    assert answers[0].choices[0].token_ids != answers[1].choices[0].token_ids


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
