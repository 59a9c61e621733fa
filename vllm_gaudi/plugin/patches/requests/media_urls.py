"""Keeps a request's URL from reaching the server's own network, and answers a URL that fails with a 400.

Both versions fetch from any address unless --allowed-media-domains is set, and then still follow any redirect.
"""

import asyncio
import contextlib
import io
import math
from collections.abc import Iterator

import aiohttp
from PIL import Image
from vllm.exceptions import VLLMUnprocessableEntityError, VLLMValidationError
from vllm.multimodal.media import MediaConnector, MediaIO, VideoMediaIO

from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.fetching import PublicConnection
from vllm_gaudi.plugin.frontend.media_budget import MediaBudget, budget_of_reader
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.frontend.videos import decoded_pixels
from vllm_gaudi.plugin.patches.patch import Original, patch

_CONNECTOR = "vllm.multimodal.media.connector:MediaConnector"
_UNREACHABLE = (aiohttp.ClientConnectionError, asyncio.TimeoutError, OSError)


@patch(f"{_CONNECTOR}.__init__")
def create(original: Original, connector: MediaConnector, *args: object, **kwargs: object) -> None:
    original(connector, *args, **kwargs)
    connector.connection = PublicConnection(connector.allowed_media_domains, _budget_of(connector))  # type: ignore[assignment]


@patch(f"{_CONNECTOR}.load_from_url")
def load(original: Original, connector: MediaConnector, url: str, media_io: MediaIO, **options: object) -> object:
    _share_budget(connector, media_io)
    with _as_the_clients_error():
        return original(connector, url, media_io, **options)


@patch(f"{_CONNECTOR}.load_from_url_async")
async def load_async(
    original: Original, connector: MediaConnector, url: str, media_io: MediaIO, **options: object
) -> object:
    _share_budget(connector, media_io)
    with _as_the_clients_error():
        return await original(connector, url, media_io, **options)


@patch("vllm.multimodal.media:ImageMediaIO.load_bytes")
def count_pixels(original: Original, media_io: MediaIO, data: bytes) -> object:
    """Opening an image reads only its header."""
    budget_of_reader(media_io).spend_pixels(math.prod(Image.open(io.BytesIO(data)).size))
    return original(media_io, data)


@patch("vllm.multimodal.media:VideoMediaIO.load_bytes")
def count_frames(original: Original, media_io: VideoMediaIO, data: bytes) -> object:
    budget_of_reader(media_io).spend_pixels(decoded_pixels(data, media_io.num_frames, media_io.kwargs))
    return original(media_io, data)


@patch(f"{_CONNECTOR}._load_file_url", on_0_26=True)
def load_file(original: Original, connector: MediaConnector, *args: object) -> object:
    if connector.allowed_local_media_path is None:
        raise refusal("url", "names a local file, which needs --allowed-local-media-path")
    return original(connector, *args)


def _budget_of(connector: MediaConnector) -> MediaBudget:
    """vLLM makes a connector for each chat."""
    return companion(connector, "budget", MediaBudget)


def _share_budget(connector: MediaConnector, media_io: MediaIO) -> None:
    """A video may be a list of images."""
    for reader in (media_io, getattr(media_io, "image_io", media_io)):
        vars(reader)["gaudi_budget"] = _budget_of(connector)


@contextlib.contextmanager
def _as_the_clients_error() -> Iterator[None]:
    try:
        yield
    except VLLMUnprocessableEntityError as error:
        if isinstance(error.__cause__, VLLMValidationError):  # 0.26.0 would call it an invalid URL
            raise error.__cause__ from None
        if isinstance(error.__cause__, _UNREACHABLE):  # 0.36.0 would answer with a 422
            raise _unreadable(error.__cause__) from error
        raise
    except (*_UNREACHABLE, aiohttp.ClientError, NotImplementedError) as error:
        raise _unreadable(error) from error


def _unreadable(error: BaseException) -> Exception:
    return refusal("url", f"cannot be read ({type(error).__name__}: {str(error)[:300]})")
