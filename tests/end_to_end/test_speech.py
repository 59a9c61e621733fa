"""The published whisper-tiny, against transformers."""

import io
import itertools
import json
import re
import shutil
import socket

import av
import numpy as np
import pytest
import soxr
import torch

from tests.cli.test_check import report_in, run_check_of_the_model
from tests.cli.test_plan import planned
from tests.plugin.platform.test_startup import refusal
from tests.support.devices import DEVICES
from tests.support.offline import EAGER, open_llm
from tests.support.processes import Child, isolated
from tests.support.server import Server, together
from tests.support.speech import NAMES, RATE, as_file, clip, silence, whisper

slow = pytest.mark.slow
FLAGS = "--max-model-len 448 --max-num-seqs 4 --max-num-batched-tokens 1500 --block-size 128"
LIMITS = {"max_model_len": 448, "max_num_seqs": 3, "max_num_batched_tokens": 3000, "block_size": 128}
START = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
CONTEXT = "<|startofprev|>" + " A walk by the river." * 12  # more than one tile of queries


@pytest.fixture(scope="module")
def server():
    with Server(DEVICES[-1], FLAGS, whisper(), {"STANDIN_MEMORY_GIB": "2"}) as running:
        yield running
        running.assert_nothing_compiled()


def post(server, file, route="transcriptions", **fields):
    return server.http.post(f"/v1/audio/{route}", files={"file": ("clip", file)}, data={"temperature": 0, **fields})


def answer(server, file, **fields):
    response = post(server, file, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def streamed(server, file, **fields):
    lines = post(server, file, language="en", stream=True, **fields).text.splitlines()
    return [json.loads(line[6:])["choices"][0]["delta"]["content"] for line in lines if line.startswith("data: {")]


def words(text):
    return re.findall(r"\w+", text.lower())


def test_languages_are_detected_and_translated_in_one_batch(server):
    asked = [*((name, "transcriptions") for name in NAMES), ("german", "translations")]
    texts = together(lambda job: answer(server, as_file(clip(job[0]), subtype="FLOAT"), route=job[1])["text"], asked)
    tasks = {"transcriptions": "transcribe", "translations": "translate"}
    assert texts == [server.judge.text(clip(name), task=tasks[route]) for name, route in asked]
    assert {"river", "sea"} <= set(words(texts[0]))
    assert "morgen" in words(texts[2])


def test_a_stream_of_a_long_file(server):
    file = as_file(np.concatenate([clip("river"), silence(27), clip("call")]), "FLAC")
    deltas = streamed(server, file)
    assert len(deltas) > 10
    assert words("".join(deltas)) == words(server.judge.text(clip("river")) + server.judge.text(clip("call")))


def test_timestamps(server):
    samples = np.concatenate([clip("river"), silence(1), clip("call")])
    found = answer(server, as_file(samples), language="en", response_format="verbose_json")
    options = {"language": "en", "return_timestamps": True, "return_segments": True}
    (expected,) = server.judge.model.generate(server.judge.features(samples), **options)["segments"]
    times = [[segment[name] for segment in each for name in ("start", "end")] for each in (found["segments"], expected)]
    assert times[0] == pytest.approx(list(map(float, times[1])), abs=0.01)
    assert {"river", "weather"} <= set(words(found["text"]))

    cut = answer(server, as_file(samples), language="en", response_format="verbose_json", max_completion_tokens=3)
    assert words(cut["text"]) == words(found["text"])[:3]


def test_noises_are_not_written_down(server):
    """Without a stream, 0.36.0 would try so unlikely a text again at random."""
    noise = np.random.default_rng(0).normal(0, 0.1, 5 * RATE).astype(np.float32)
    for samples in (silence(3), noise):
        text = "".join(streamed(server, as_file(samples, subtype="FLOAT"), max_completion_tokens=8))
        assert text == server.judge.text(samples, language="en", max_new_tokens=8)


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [
        ("MP3", 44100, 2),
        *(pytest.param(*case, marks=slow) for case in (("WAV", 8000, 1), ("FLAC", 96000, 6), ("OGG", 48000, 2))),
    ],
)
def test_any_format_rate_and_channels_give_the_same_words(server, kind, rate, channels):
    samples = soxr.resample(clip("call"), RATE, rate)[:, None].repeat(channels, 1)
    text = answer(server, as_file(samples, kind, rate), language="en")["text"]
    assert words(text) == words(server.judge.text(clip("call")))


def test_lossless_audio_at_the_models_rate_in_a_container_for_video(server):
    file = io.BytesIO()
    with av.open(file, "w", "matroska") as container:
        stream = container.add_stream("pcm_s16le", RATE, layout="stereo")
        frame = av.AudioFrame.from_ndarray((clip("call").repeat(2)[None] * 2**15).astype(np.int16), "s16", "stereo")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    assert words(answer(server, file.getvalue(), language="en")["text"]) == words(server.judge.text(clip("call")))


def test_a_prompt_is_given_as_transformers_gives_it(server):
    text = "Kall. Tomorow."
    fields = {"language": "en", "prompt": text, "stream": True, "stream_include_usage": True}
    usage = json.loads(post(server, as_file(silence(1)), **fields).text.split("data: ")[-2])["usage"]
    frames = 100  # of that second
    assert usage["prompt_tokens"] - frames == len(server.judge.processor.get_prompt_ids(text)) + 4


def test_a_later_clips_times_start_where_it_was_cut(server):
    noise = np.random.default_rng(0).normal(0, 1e-3, 31 * RATE).astype(np.float32)
    noise[int(29.1 * RATE) : int(29.3 * RATE)] = 0  # the quietest place
    file = as_file(np.concatenate([noise[: int(29.3 * RATE)], clip("call")]), subtype="FLOAT")
    fields = {"language": "en", "response_format": "verbose_json", "max_completion_tokens": 20}
    spoken = next(each for each in answer(server, file, **fields)["segments"] if "call" in words(each["text"]))
    assert spoken["start"] == pytest.approx(29.2, abs=0.15)


def test_bad_files_get_a_400(server):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/a.mp3"
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{address}\n#EXT-X-ENDLIST\n".encode()
        for file, fields, message in (
            (b"", {}, "audio"),
            (b"not a sound" * 100, {}, "must be audio"),
            (playlist, {}, "must be audio"),
            (b"ffconcat version 1.0\nfile tests/support/speech/call.ogg\n", {}, "must be audio"),
            (as_file(silence(0)), {}, "no audio"),
            (as_file(silence(1) + np.nan, subtype="FLOAT"), {}, "finite"),
            (as_file(silence(1) + 1e30, subtype="FLOAT"), {}, "too loud"),
            (as_file(silence(1), rate=16), {}, "duration"),
            (as_file(np.zeros((2**23 + RATE, 8), np.int16), "FLAC", 96000), {}, "in all its channels"),
            (as_file(silence(1)), {"prompt": "word " * 500}, "length|longer"),
            (as_file(silence(1)), {"language": "xx"}, "language"),
            (as_file(silence(1)), {"use_beam_search": True}, "use_beam_search"),
        ):
            response = post(server, file, **{"language": "en", **fields})
            assert response.status_code == 400, (message, response.text)
            assert re.search(message, response.text), response.text
        with pytest.raises(BlockingIOError):
            listener.accept()
    assert server.healthy()


def transcribe_under_pressure(folder, jobs, **options):
    """More clips than rows, and all that run are preempted once."""
    from vllm import SamplingParams

    llm = open_llm(folder, **{**LIMITS, **options})
    at_ready = llm.collective_rpc("compiled")
    engine = llm.llm_engine
    step = engine.step
    steps = itertools.count()

    def step_or_preempt():
        if next(steps) == 5:
            assert engine.reset_prefix_cache(reset_running_requests=True)
        return step()

    def prompt(samples, start):
        return {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (samples, RATE)}},
            "decoder_prompt": start,
        }

    for bad, message in ((START, "audio|multi-modal"), (prompt(silence(1), {"prompt_token_ids": [-5]}), "vocabulary")):
        with pytest.raises(Exception, match=message):
            llm.generate(bad)
    engine.step = step_or_preempt
    params = SamplingParams(temperature=0, max_tokens=40, logprobs=0)
    answers = []
    for result in llm.generate(list(itertools.starmap(prompt, jobs)), params, use_tqdm=False):
        output = result.outputs[0]
        values = [report[token].logprob for token, report in zip(output.token_ids, output.logprobs, strict=True)]
        answers.append((result.prompt_token_ids, list(output.token_ids), values))
    assert options.get("enforce_eager") or llm.collective_rpc("compiled") == at_ready
    engine.engine_core.shutdown()
    return answers


JOBS = [("river", START), ("call", START), ("river", CONTEXT + START), ("call", START)]


@pytest.mark.parametrize(
    ("runs_on", "options"),
    [
        ("cpu", EAGER),
        pytest.param("cpu", {}, marks=slow),
        pytest.param(DEVICES[-1], EAGER, marks=slow),
        pytest.param(DEVICES[-1], {**EAGER, "tensor_parallel_size": 2}, marks=slow),
    ],
)
def test_tokens_and_logprobs_under_preemption(runs_on, options):
    folder, judge = whisper()
    jobs = [(clip(name), start) for name, start in JOBS]
    options = {**options, "env": {**options.get("env", {}), "STANDIN_MEMORY_GIB": "2"}}
    answers = isolated(runs_on, transcribe_under_pressure, folder, jobs, **options)
    for (samples, start), (prompt, output, logprobs) in zip(jobs, answers, strict=True):
        assert start != START or output[:-1] == judge.tokens(samples, language="en")
        assert logprobs == pytest.approx(judge.logprobs(samples, prompt, output), abs=2e-3)


@slow
def test_bfloat16_rounds_like_transformers():
    folder, judge = whisper()
    jobs = [(clip(name), start) for name, start in JOBS[:2]]
    env = {**EAGER["env"], "STANDIN_MEMORY_GIB": "2"}
    answers = isolated(
        DEVICES[-1], transcribe_under_pressure, folder, jobs, dtype="bfloat16", enforce_eager=True, env=env
    )
    ours = []
    theirs = []
    for (samples, _), (prompt, output, logprobs) in zip(jobs, answers, strict=True):
        exact = np.array(judge.logprobs(samples, prompt, output))
        ours += list(abs(logprobs - exact))
        theirs += list(abs(judge.logprobs(samples, prompt, output, torch.bfloat16) - exact))
    assert np.mean(ours) < 2 * np.mean(theirs)


@slow
def test_pairs_that_are_not_served_are_refused(tmp_path):
    shutil.copytree(whisper()[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text('{"is_multilingual": false}')
    flags = "--enable-lora --kv-cache-dtype fp8 --enable-sleep-mode --kv-offloading-size 1"
    log = refusal(flags, folder=str(tmp_path))[1]
    assert "English alone" in log
    assert all(f"a speech model with {name}" in log for name in ("LoRA", "an FP8 cache", "sleep", "a KV connector"))


@slow
def test_a_plan_counts_each_sequences_clip():
    report = planned(whisper()[0], "--card", "gaudi3", "--dtype", "bfloat16")
    clips = 65 * 4 * 2 * 1500 * 384 * 2  # rows, layers, keys and values, states, width, bytes
    assert report["fits"]
    assert clips < report["runner_bytes"] < 1.2 * clips


@slow
def test_a_check_compares_with_transformers():
    with Child("cpu", run_check_of_the_model, whisper()[0], "--json", "--dtype=float32", "--enforce-eager") as child:
        assert child.result() == 0, child.log[-3000:]
        assert {"name": "clips", "status": "ok"}.items() <= report_in(child.log)["checks"][-3].items()
