"""Audio in a chat, through the pool of images, against transformers."""

import io

import numpy as np
import pytest
import soxr

from tests.plugin.worker.test_images import ask_under_pressure, errors_of
from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.processes import isolated
from tests.support.server import Server, together
from tests.support.speech import RATE, as_file
from tests.support.vision import audio_part, openai_message, picture, sound, tiny_vision
from vllm_gaudi.plugin.compat import ON_0_26
from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.audio import decode

slow = pytest.mark.slow
LONGEST = 4  # seconds, in the tiny model
PROMPTS = [
    ("what is said", sound(1)),
    ("what is said", sound(1, seed=1)),
    (sound(0.04), "the shortest, and the longest", sound(LONGEST)),
    ("beside an image", picture(64, 64), sound(0.537), "and again", sound(1)),
    ("only text",),
]


def chat(server, *parts, **options):
    body = {"messages": openai_message(*parts), "temperature": 0, "max_tokens": 12, "ignore_eos": True}
    return server.http.post(
        "/v1/chat/completions", json={**body, "return_token_ids": True, "logprobs": True, **options}
    )


def answer_in(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return response.json()["prompt_token_ids"], choice["token_ids"], logprobs


def test_clips_on_a_compiled_server(tmp_path):
    folder, judge = tiny_vision("gemma4_e4b")
    flags = f"--max-num-seqs 2 --max-num-batched-tokens 64 --allowed-local-media-path {tmp_path}"
    flags += "" if ON_0_26 else " --trust-request-mm-kwargs"
    with Server(DEVICES[-1], flags, (folder, judge)) as server:
        answers = together(lambda parts: answer_in(chat(server, *parts)), PROMPTS)
        judge.assert_answers(PROMPTS, answers)
        assert answers[0][2] != pytest.approx(answers[1][2], abs=0.02), "the model does not tell its clips apart"

        def at(url):
            return {"type": "audio_url", "audio_url": {"url": url}}

        stereo = soxr.resample(sound(1), RATE, 44100)[:, None].repeat(2, 1)
        (tmp_path / "clip.flac").write_bytes(as_file(stereo, "FLAC", 44100))
        tokens, _, logprobs = answer_in(chat(server, "what is said", at(f"file://{tmp_path}/clip.flac")))
        assert (tokens, logprobs[0]) == (answers[0][0], pytest.approx(answers[0][2][0], abs=0.1))

        whole_numbers = audio_part(as_file(sound(1)))
        by_ffmpeg = {"media_io_kwargs": {"audio": {"audio_backend": "pyav"}}}
        _, _, logprobs = answer_in(chat(server, "what is said", whole_numbers, **by_ffmpeg))
        assert logprobs[0] == pytest.approx(answers[0][2][0], abs=0.01)
        sized = answer_in(chat(server, sound(LONGEST + 0.2), mm_processor_kwargs={"do_pan_and_scan": False}))
        assert sized[0].count(judge.model.config.audio_token_id) == 100

        (tmp_path / "list").write_text("ffconcat version 1.0\nfile clip.flac\n")
        with (tmp_path / "huge").open("wb") as huge:
            huge.truncate(limits.MAX_FETCHED_BYTES + 1)
        slowest = audio_part(as_file(np.zeros(590, np.float32), rate=1))
        for parts, message in (
            ([audio_part(b"")], "cannot be processed" if ON_0_26 else "is empty"),
            ([audio_part(b"no audio")], "must be audio in WAV"),
            ([at(f"file://{tmp_path}/list")], "must be audio in WAV"),
            ([at("data:audio/wav;base64,no base64")], "audio"),
            ([at(f"{server.url}/health")], "public address"),
            ([at(f"file://{tmp_path}/huge")], f"at most {limits.MAX_FETCHED_BYTES} bytes"),
            ([sound(0)], "holds no audio"),
            ([sound(0.03)], f"from 0.04 to {LONGEST} seconds"),
            ([sound(LONGEST + 0.3)], f"from 0.04 to {LONGEST} seconds"),
            ([sound(1) * np.nan], "not finite"),
            ([audio_part(as_file(sound(0.1), rate=9_999_991))], "at most 768000 samples a second"),
            ([slowest] * 8, "samples in all their audio"),
        ):
            response = chat(server, *parts)
            assert (response.status_code, message in response.text) == (400, True), response.text
        loud, beside = together(lambda parts: chat(server, *parts), [[sound(1) * 3e38], PROMPTS[0]])
        assert loud.status_code in (200, 400)
        judge.assert_answers(PROMPTS[:1], [answer_in(beside)])
        server.assert_nothing_compiled()


@pytest.mark.parametrize(
    ("where", "options"), [(DEVICES[0], {}), pytest.param(DEVICES[-1], {"tensor_parallel_size": 2}, marks=slow)]
)
def test_offline_in_chunks_and_under_preemption(where, options):
    folder, judge = tiny_vision("gemma4_e4b")
    answers, _ = isolated(where, ask_under_pressure, folder, list(map(judge.prompt, PROMPTS)), **options, **EAGER)
    judge.assert_answers(2 * PROMPTS, answers)


def test_decoding_stops_at_the_limit_whatever_the_header_says(monkeypatch):
    file = as_file(sound(1)[:, None].repeat(2, 1))
    monkeypatch.setattr(limits, "MAX_AUDIO_SAMPLES", 2 * RATE)
    assert len(decode(io.BytesIO(file), None, 600)[0]) == RATE
    monkeypatch.setattr(limits, "MAX_AUDIO_SAMPLES", 2 * RATE - 1)
    with pytest.raises(ValueError, match="samples in all its channels"):
        decode(io.BytesIO(file), None, 600)


@slow
def test_bfloat16_rounds_like_transformers():
    ours, theirs = errors_of("gemma4_e4b", PROMPTS)
    assert ours < 2 * theirs
