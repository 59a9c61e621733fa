"""Through a server, while a sound request is in flight."""

import base64
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from PIL import Image

from tests.support.devices import DEVICES
from tests.support.hostile import try_every_field
from tests.support.offline import EAGER
from tests.support.server import Server
from tests.support.vision import as_png, openai_message, picture, tiny_vision
from vllm_gaudi.plugin.compat import VERSION

IMAGE = picture(64, 40)
PNG = as_png(IMAGE)
FLAGS = "--enforce-eager --limit-mm-per-prompt.image=2"
if VERSION != "0.26.0":  # later versions refuse a request's own options by default, before we see them
    FLAGS += " --trust-request-mm-kwargs --enable-scale-out"


def claiming(width, height):
    """A small file whose header states this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def data_url(kind):
    return {"url": f"data:{kind};base64,{base64.b64encode(b'none').decode()}"}


BAD = {
    "not an image": ([b"words"], {}, "image"),
    "cut short": ([PNG[: len(PNG) // 2]], {}, "image"),
    "too many pixels": ([claiming(60_000, 60_000)], {}, "pixels"),
    "too narrow": ([picture(3000, 2)], {}, "aspect ratio"),
    "too many": ([IMAGE] * 3, {}, "At most 2 image"),
    "too long": (["a" * 490, IMAGE], {}, "length"),
    "own options": ([IMAGE], {"mm_processor_kwargs": {"patch_size": 3}}, "mm_processor_kwargs"),
    "video": ([{"type": "video_url", "video_url": data_url("video/mp4")}], {}, "video"),
    "audio": ([{"type": "audio_url", "audio_url": data_url("audio/wav")}], {}, "audio"),
}


def chat(server, parts, **options):
    body = {"messages": openai_message(*parts), "temperature": 0, "max_tokens": 8, "ignore_eos": True}
    return server.http.post("/v1/chat/completions", json={**body, "return_token_ids": True, **options})


def assert_each_image_gets_its_own_answer_whatever_its_uuid(server, judge):
    def assert_sees(image, part):
        answer = chat(server, [part]).json()
        judge.seeing([image]).assert_greedy(answer["prompt_token_ids"], answer["choices"][0]["token_ids"])

    def with_uuid(image, uuid):
        return {**openai_message(image)[0]["content"][0], "uuid": uuid}

    own, shared = "a" * 32, "b" * 32
    for uuid in ("", "1", shared):
        for image in (picture(64, 40, 1), picture(64, 40, 2)):
            assert_sees(image, with_uuid(image, uuid))
    alone = {"type": "image_url", "image_url": None}
    for uuid in (own, "2"):
        assert_sees(image, with_uuid(image, uuid))
    assert_sees(image, {**alone, "uuid": own})
    assert {chat(server, [{**alone, "uuid": uuid}]).status_code for uuid in ("", "2", shared, "c" * 32)} == {400}


def read_with_no_memory():
    from vllm.multimodal.media import ImageMediaIO

    with mock.patch("PIL.Image.open", side_effect=MemoryError), pytest.raises(Exception) as error:
        ImageMediaIO().load_bytes(PNG)
    return error.type


def test_the_servers_own_lack_of_memory_is_not_the_clients_error(in_patched_vllm):
    assert in_patched_vllm(read_with_no_memory) is MemoryError


def test_each_bad_request_gets_a_400_and_the_others_their_answers():
    folder, judge = tiny_vision("qwen2_5_vl")
    sound = ["what is this", IMAGE]
    with Server(DEVICES[0], FLAGS, (folder, judge), EAGER["env"]) as server, ThreadPoolExecutor() as pool:
        in_flight = pool.submit(chat, server, sound, max_tokens=200)
        responses = {name: chat(server, parts, **options) for name, (parts, options, _) in BAD.items()}
        wrong = {
            name: (response.status_code, response.text[:300])
            for name, response in responses.items()
            if response.status_code != 400 or BAD[name][2] not in response.text
        }
        assert not wrong
        clear = IMAGE.convert("RGBA")
        clear.putalpha(0)
        black = {"media_io_kwargs": {"image": {"rgba_background_color": [0, 0, 0]}}}
        for colour, options in (("black", black), ("white", {})):
            answer = chat(server, [clear], **options).json()
            seeing = judge.seeing([Image.new("RGB", IMAGE.size, colour)])
            seeing.assert_greedy(answer["prompt_token_ids"], answer["choices"][0]["token_ids"])
        assert_each_image_gets_its_own_answer_whatever_its_uuid(server, judge)
        rendered = server.http.post("/v1/chat/completions/render", json={"messages": openai_message(*sound)}).json()
        refused = server.http.post("/inference/v1/generate", json=rendered)
        assert (refused.status_code, "features" in refused.text) == (400, True)
        faults = try_every_field(server, seed=7)[1]
        assert faults == [], "\n".join(faults)
        for answer in (in_flight.result().json(), chat(server, sound).json()):
            judge.seeing(sound).assert_greedy(answer["prompt_token_ids"], answer["choices"][0]["token_ids"])
