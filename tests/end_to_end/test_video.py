"""Videos, and a request's own options for the processor, against transformers."""

import base64
from importlib.metadata import version

import numpy as np
import pytest

from tests.plugin.worker.test_images import ask_under_pressure
from tests.support.devices import DEVICES
from tests.support.offline import COUNT, EAGER, open_llm
from tests.support.processes import isolated, patched
from tests.support.server import Server
from tests.support.vision import LIMITS, VisionJudge, _Seeing, openai_message, picture, tiny_vision

slow = pytest.mark.slow
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
IMAGE = VIDEO.replace("video", "image")


def frames(count, width, height, seed=0):
    return np.stack([picture(width, height, 100 * seed + frame) for frame in range(count)])


def described(video):
    """At this rate a video has no more times than columns. Otherwise transformers puts the text after it too early."""
    return {"fps": 8.0, "total_num_frames": len(video), "frames_indices": list(range(len(video)))}


def seeing(judge, text, videos, images):
    options = {"videos": videos, "video_metadata": list(map(described, videos)), "do_sample_frames": False}
    inputs = judge.processor(text=[text], images=images or None, return_tensors="pt", **options)
    return _Seeing(judge.model, dict(inputs))


@pytest.mark.parametrize(
    ("name", "options"),
    [("qwen3_vl", EAGER), *(pytest.param(name, {}, marks=slow) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5"))],
)
def test_videos_beside_images_in_chunks_and_under_preemption(name, options):
    if name == "qwen2_5_vl" and version("vllm") < "0.36":
        pytest.skip("it has no video there")
    folder, judge = tiny_vision(name)
    asked = [
        (f"what happens{VIDEO}:", [frames(4, 48, 32)], []),
        (f"what happens{VIDEO}:", [frames(4, 48, 32, seed=1)], []),
        (f"{IMAGE}and{VIDEO}then{VIDEO}:", [frames(8, 32, 32), frames(2, 24, 64)], [picture(40, 40)]),
    ]
    prompts = []
    for text, videos, images in asked:
        media = {"video": [(each, {**described(each), "do_sample_frames": False}) for each in videos]}
        prompts.append({"prompt": text, "multi_modal_data": {**media, **({"image": images} if images else {})}})
    answers, compiled = isolated(DEVICES[-1], ask_under_pressure, folder, prompts, **options)
    for case, (tokens, output, logprobs) in zip(2 * asked, answers, strict=True):
        reference = seeing(judge, *case)
        assert tokens == reference.inputs["input_ids"][0].tolist()
        reference.assert_greedy(tokens, output, COUNT)
        assert logprobs == pytest.approx(reference.logprobs(tokens, output)[len(tokens) - 1 :], abs=2e-3)
    assert answers[0][2] != pytest.approx(answers[1][2], abs=0.02)
    assert options or not compiled


def ask_about_a_slow_video(folder, **options):
    llm = open_llm(folder, **LIMITS, **options)
    video = frames(8, 32, 32)
    media = {"video": [(video, {**described(video), "fps": 1e-4, "do_sample_frames": False})]}
    with pytest.raises(Exception, match=r"may last at most|At most 0 video"):
        llm.generate({"prompt": VIDEO, "multi_modal_data": media})


def test_a_videos_times_cannot_pass_the_rotary_table():
    isolated(DEVICES[0], ask_about_a_slow_video, tiny_vision("qwen2_5_vl")[0], **EAGER)


def as_file(path, video):
    import cv2

    writer = cv2.VideoWriter(str(path), cv2.VideoWriter_fourcc(*"mp4v"), 2, video.shape[2:0:-1])
    for frame in video:
        writer.write(frame)
    writer.release()
    return path.read_bytes()


def test_files_and_options_on_a_compiled_server(tmp_path):
    folder, judge = tiny_vision("qwen3_vl")
    file = as_file(tmp_path / "video.mp4", frames(4, 48, 32))
    flags = "--max-num-seqs 2 --max-num-batched-tokens 64"
    if version("vllm") >= "0.36":
        flags += " --trust-request-mm-kwargs"
    with Server(DEVICES[-1], flags, (folder, judge)) as server:

        def chat(part, **options):
            if isinstance(part, bytes):
                url = f"data:video/mp4;base64,{base64.b64encode(part).decode()}"
                part = {"type": "video_url", "video_url": {"url": url}}
            body = {"messages": openai_message(part), "temperature": 0, "max_tokens": 4, "return_token_ids": True}
            return server.http.post("/v1/chat/completions", json={**body, **options})

        answer = chat(file).json()
        assert answer["prompt_token_ids"].count(judge.model.config.video_token_id) == 2 * 24

        image = picture(90, 90)
        answer = chat(image, mm_processor_kwargs={"max_pixels": 40 * 64}).json()
        assert "error" not in answer, answer
        smaller = VisionJudge(judge.model, judge.processor, size={"shortest_edge": 4 * 64, "longest_edge": 40 * 64})
        reference = smaller.seeing([image])
        assert answer["prompt_token_ids"] == reference.inputs["input_ids"][0].tolist()
        reference.assert_greedy(answer["prompt_token_ids"], answer["choices"][0]["token_ids"])

        for part, options, message in (
            (b"", {}, "video"),
            (file[: len(file) // 2], {}, "video"),
            (b"ffconcat version 1.0\nfile video.mp4\n", {}, "must be an MP4"),
            (file, {"media_io_kwargs": {"video": {"fps": "many"}}}, "video"),
            (picture(200, 200), {"mm_processor_kwargs": {"max_pixels": 200 * 64}}, "this server takes"),
            (image, {"mm_processor_kwargs": {"min_pixels": 10**9}}, "min_pixels"),
            (image, {"mm_processor_kwargs": {"merge_size": 1}}, "takes only"),
        ):
            response = chat(part, **options)
            assert (response.status_code, message in response.text) == (400, True), response.text
        assert chat(file).status_code == 200
        server.assert_nothing_compiled()


def decode_within(limit, most, file):
    from unittest import mock

    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MediaConnector

    url = f"data:video/mp4;base64,{base64.b64encode(file).decode()}"
    with mock.patch(f"vllm_gaudi.plugin.frontend.limits.{limit}", most):
        MediaConnector().fetch_video(url)
    with (
        mock.patch(f"vllm_gaudi.plugin.frontend.limits.{limit}", most - 1),
        pytest.raises(VLLMValidationError, match=f"at most {most - 1} pixels"),
    ):
        MediaConnector().fetch_video(url)


@pytest.mark.parametrize(("limit", "count"), [("MAX_VIDEO_PIXELS", 40), ("MAX_PIXELS_OF_CHAT", 40)])
def test_a_videos_pixels_are_counted_from_its_header(tmp_path, limit, count):
    file = as_file(tmp_path / "video.mp4", frames(count, 48, 32))
    isolated(DEVICES[0], patched, decode_within, limit, count * 48 * 32, file)
