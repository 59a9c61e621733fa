"""Every URL here leads to a mock on loopback. Other addresses are only classified."""

import asyncio
import gzip
import os
from functools import partial
from unittest import mock

import pytest

from tests.support.mock_site import mock_site
from tests.support.vision import as_png, picture
from vllm_gaudi.plugin.compat import VERSION

PNG = as_png(picture(8, 6))


def outcome(url, is_async, allowed=None):
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MediaConnector

    connector = MediaConnector(allowed_media_domains=allowed)
    try:
        image = asyncio.run(connector.fetch_image_async(url)) if is_async else connector.fetch_image(url)
    except VLLMValidationError as error:
        return str(error)
    return image.media.size


def fetch_from_mocks(is_async, folder):
    fetch = partial(outcome, is_async=is_async)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    with mock_site(lambda path: (200, {}, PNG), "127.0.0.2") as unnamed:
        answers = {
            "/image": (200, {}, PNG),
            "/within": (302, {"Location": "/image"}, b""),
            "/away": (302, {"Location": f"{unnamed.url}/image"}, b""),
            "/bomb": (200, {"Content-Encoding": "gzip"}, gzip.compress(bytes(2**27), 1)),
        }
        with mock_site(answers.get) as site:
            for host in ("127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"):
                assert "no public address" in fetch(f"http://{host}:{site.server_port}/image"), host
            assert site.asked == []

            named = partial(fetch, allowed=["127.0.0.1"])
            assert named(f"{site.url}/image") == named(f"{site.url}/within") == (8, 6)
            with mock.patch("vllm_gaudi.plugin.frontend.fetching.is_public", lambda address: True):
                assert "does not name" in named(f"{site.url}/away")
            with mock.patch("vllm_gaudi.plugin.frontend.fetching.is_public", "127.0.0.1".__eq__):
                assert fetch(f"{site.url}/image") == (8, 6)
                assert "no public address" in fetch(f"{site.url}/away")
                assert f"{2**26} bytes" in fetch(f"{site.url}/bomb")
            assert unnamed.asked == []
    assert "cannot be read" in named(f"{site.url}/image")  # nothing listens there any more
    assert "allowed-local-media-path" in fetch(f"file://{folder}/image.png")
    assert "cannot be read" in fetch("data:image/png;utf8,x")
    return site.asked


@pytest.mark.parametrize("is_async", [True, False], ids=["server", "offline"])
def test_only_a_public_or_named_host_is_asked(in_patched_vllm, is_async, tmp_path):
    assert in_patched_vllm(fetch_from_mocks, is_async, str(tmp_path))[:4] == ["/image", "/within", "/image", "/away"]


def fetch_from_a_name_that_changes():
    import socket

    real = socket.getaddrinfo
    with mock_site(lambda path: (200, {}, PNG)) as checked:
        meanings = iter(["127.0.0.1"])
        with (
            mock.patch("socket.getaddrinfo", lambda host, *args: real(next(meanings, "127.0.0.2"), *args)),
            mock.patch("vllm_gaudi.plugin.frontend.fetching.is_public", "127.0.0.1".__eq__),
        ):
            return outcome(f"http://localhost:{checked.server_port}/image", is_async=True)


def test_the_address_that_was_checked_is_the_one_that_is_asked(in_patched_vllm):
    assert in_patched_vllm(fetch_from_a_name_that_changes) == (8, 6)


PUBLIC = ("93.184.216.34", "2606:2800:220:1::1", "::ffff:93.184.216.34", "64:ff9b::5db8:d822")
NOT_PUBLIC = (
    *("0.0.0.0", "10.1.2.3", "100.64.0.1", "169.254.0.9", "172.16.0.1", "192.0.0.192", "192.168.1.1", "224.0.0.1"),
    *("::", "::1", "fe80::1", "fec0::1", "fd00::1", "ff02::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"),
)


def test_which_addresses_are_public():
    from vllm_gaudi.plugin.frontend.fetching import is_public

    assert tuple(filter(is_public, PUBLIC + NOT_PUBLIC)) == PUBLIC


def fetch_other_kinds():
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MediaConnector

    connector = MediaConnector()
    with pytest.raises(VLLMValidationError, match="must be audio in WAV"):
        connector.fetch_audio("data:audio/mp4;base64,AAAA")
    with pytest.raises(VLLMValidationError, match="public"):
        connector.fetch_video("http://127.0.0.1:1/video.mp4")


def test_audio_must_be_of_a_known_format_and_a_videos_url_public(in_patched_vllm):
    in_patched_vllm(fetch_other_kinds)


def fetch_for_one_chat(limit, most):
    from vllm.exceptions import VLLMValidationError
    from vllm.multimodal.media import MediaConnector

    with mock_site(lambda path: (200, {}, PNG)) as site, mock.patch(f"vllm_gaudi.plugin.frontend.limits.{limit}", most):
        for _ in range(2):
            connector = MediaConnector(allowed_media_domains=["127.0.0.1"])
            assert [connector.fetch_image(f"{site.url}/image").media.size for _ in range(2)] == [(8, 6)] * 2
            with pytest.raises(VLLMValidationError, match=f"at most {most} "):
                connector.fetch_image(f"{site.url}/image")


def test_the_images_of_one_chat_share_a_budget(in_patched_vllm):
    in_patched_vllm(fetch_for_one_chat, "MAX_PIXELS_OF_CHAT", 2 * 8 * 6)
    if VERSION == "0.26.0":  # 0.36.0 has such a limit itself
        in_patched_vllm(fetch_for_one_chat, "MAX_FETCHED_BYTES_OF_CHAT", 2 * len(PNG))
