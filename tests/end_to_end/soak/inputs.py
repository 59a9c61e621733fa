"""Random requests of other inputs than tokens. Each gives its kind, and the checks to run on its answer."""

import base64
import contextlib
import functools
import tempfile
from pathlib import Path

import httpx
import torch

from tests.end_to_end.test_prompt_embeddings import assert_greedy, saved, soft_prompt
from tests.end_to_end.test_video import VIDEO, as_file, frames
from tests.support import speech
from tests.support.models import VOCABULARY
from tests.support.server import prompt
from tests.support.vision import _Seeing, as_png, openai_message, picture, sound


def _fate(rng):
    return rng.choices(["answered", "cancelled", "refused"], [8, 1, 1])[0]


def _send(server, rng, fate, route, **request):
    """Gives the body of the answer, if the request is to be answered."""
    if fate == "cancelled":
        with contextlib.suppress(httpx.ReadTimeout):
            server.http.post(route, timeout=httpx.Timeout(60, read=rng.uniform(0.01, 0.4)), **request)
        return None
    response = server.http.post(route, **request)
    assert response.status_code == (400 if fate == "refused" else 200), response.text
    return response.json() if fate == "answered" else None


def prompt_embeddings(server, rng):
    fate = _fate(rng)
    embeddings = soft_prompt(server.judge, rng.choice([1, 16, 40, rng.randint(1, 150)]), rng.randrange(5))
    sent = embeddings * torch.nan if fate == "refused" else embeddings
    body = server._body(None, rng.randint(1, 30), {"prompt_embeds": saved(sent), "logprobs": 0})
    if not (answer := _send(server, rng, fate, "/v1/completions", **body)):
        return fate, []
    (choice,) = answer["choices"]
    logprobs = choice["logprobs"]["token_logprobs"]
    return "prompt embeddings", [lambda: assert_greedy(server.judge, embeddings, choice["token_ids"], logprobs)]


def _chat(server, rng, fate, kind, parts, seeing):
    """`seeing` makes the judge of this chat."""
    count = rng.randint(1, 20)
    options = {"temperature": 0, "max_tokens": count, "ignore_eos": True, "return_token_ids": True}
    body = {"messages": openai_message(*parts), **options}
    if not (answer := _send(server, rng, fate, "/v1/chat/completions", json=body)):
        return fate, []

    def check():
        judge = seeing()
        assert answer["prompt_token_ids"] == judge.inputs["input_ids"][0].tolist()
        judge.assert_greedy(answer["prompt_token_ids"], answer["choices"][0]["token_ids"], count)

    return kind, [check]


def _text(rng):
    return rng.choice(["what is this", "a start that fills a block of the cache", str(rng.random())])


def images(judge):
    def send(server, rng):
        fate = _fate(rng)
        sizes = [(24 + 7 * rng.randrange(9), 24 + 11 * rng.randrange(5)) for _ in range(rng.choice([1, 1, 2]))]
        parts = [_text(rng), *(picture(*size) for size in sizes)]
        sent = [*parts, as_png(parts[-1])[:60]] if fate == "refused" else parts
        return _chat(server, rng, fate, "images", sent, lambda: judge.seeing(parts))

    return send


def sounds(judge):
    def send(server, rng):
        fate = _fate(rng)
        parts = [
            _text(rng),
            *(sound(rng.choice([0.1, 0.77, 3]), rng.randrange(8)) for _ in range(rng.choice([1, 1, 2]))),
        ]
        sent = [*parts, sound(rng.choice([0, 5]))] if fate == "refused" else parts
        return _chat(server, rng, fate, "audio", sent, lambda: judge.seeing(parts))

    return send


@functools.cache
def _video(count, seed):
    """Its file, and the frames that the file holds, which lose detail."""
    import cv2

    with tempfile.TemporaryDirectory() as folder:
        file = as_file(path := Path(folder, "video.mp4"), frames(count, 48, 32, seed))
        reader = cv2.VideoCapture(str(path))
        return file, [cv2.cvtColor(reader.read()[1], cv2.COLOR_BGR2RGB) for _ in range(count)]


def videos(judge):
    def send(server, rng):
        fate = _fate(rng)
        text = _text(rng)
        file, video = _video(rng.choice([4, 6]), rng.randrange(8))
        url = f"data:video/mp4;base64,{base64.b64encode(file[:200] if fate == 'refused' else file).decode()}"

        def seeing():
            described = {"fps": 2.0, "total_num_frames": len(video), "frames_indices": list(range(len(video)))}
            options = {"videos": [video], "video_metadata": [described], "do_sample_frames": False}
            return _Seeing(judge.model, dict(judge.processor(text=[f"{text}{VIDEO}:"], return_tensors="pt", **options)))

        return _chat(server, rng, fate, "video", [text, {"type": "video_url", "video_url": {"url": url}}], seeing)

    return send


def texts_to_embed(server, rng):
    fate = _fate(rng)
    start = prompt(64, rng.randrange(3))[: rng.choice([0, 0, 20, 64])]
    texts = [start + prompt(rng.randint(1, 60), rng.random()) for _ in range(rng.choice([1, 1, 3]))]
    sent = [*texts, rng.choice([[VOCABULARY], prompt(600)])] if fate == "refused" else texts
    if not (answer := _send(server, rng, fate, "/v1/embeddings", json={"input": sent})):
        return fate, []

    def check():
        for text, found in zip(texts, answer["data"], strict=True):
            torch.testing.assert_close(torch.tensor(found["embedding"]), server.judge("embed", text), atol=1e-4, rtol=0)

    return "pooled", [check]


@functools.cache
def _transcript(judge, name, count):
    return judge.text(speech.clip(name), language="en", max_new_tokens=count)


def files_to_transcribe(server, rng):
    fate = _fate(rng)
    name = rng.choice(["river", "call"])
    count = rng.choice([3, 6, 12])
    file = speech.as_file(speech.clip(name)[: 0 if fate == "refused" else None], subtype="FLOAT")
    fields = {"temperature": 0, "language": "en", "max_completion_tokens": count}
    if not (answer := _send(server, rng, fate, "/v1/audio/transcriptions", files={"file": file}, data=fields)):
        return fate, []

    def check():
        assert answer["text"] == _transcript(server.judge, name, count)

    return "speech", [check]
