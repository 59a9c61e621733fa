"""Large requests beside a running stream: what each costs, and the longest pause that the stream sees.

The server has a tiny model, so that nearly all the time is the handling of the request.
"""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from itertools import pairwise

import httpx
import psutil

from tests.support.models import VOCABULARY, tiny
from tests.support.pooling import tiny_pooler
from tests.support.server import Client, Server, prompt

Body = Callable[[int], dict[str, object]]

_PATIENCE = 8  # seconds, after which the client leaves
_FLAGS = "--max-model-len 4096 --max-num-seqs 16 --enforce-eager"
_COMPLETE = "/v1/completions"
_CHAT = "/v1/chat/completions"
_SENTENCE = "The quick brown fox jumps over the lazy dog. "


def _text(characters: int) -> str:
    return (_SENTENCE * (1 + characters // len(_SENTENCE)))[:characters]


def _ids(count: int) -> list[int]:
    return [number % VOCABULARY for number in range(count)]


# name: (route, a usual size, a size at or near the limit, the body for a size)
_GENERATING: dict[str, tuple[str, int, int, Body]] = {
    "prompts": (_COMPLETE, 50, 1024, lambda size: {"prompt": ["Hi"] * size}),
    "choices": (_COMPLETE, 16, 2048, lambda size: {"prompt": _text(1000), "n": size, "temperature": 1}),
    "bad words, 40 prompts": (
        _COMPLETE,
        10,
        4096,
        lambda size: {"prompt": ["Hi"] * 40, "bad_words": [chr(48 + number % 64) for number in range(size)]},
    ),
    "allowed ids, 16 choices": (
        _COMPLETE,
        2000,
        300_000,
        lambda size: {"prompt": "Hi", "allowed_token_ids": _ids(size), "n": 16, "temperature": 1},
    ),
    "messages": (_CHAT, 20, 16_384, lambda size: {"messages": [{"role": "user", "content": "a"}] * size}),
    "invalid messages": (_CHAT, 100, 16_384, lambda size: {"messages": [{"role": 1}] * size}),
    "characters to truncate": (
        _COMPLETE,
        200_000,
        30_000_000,
        lambda size: {"prompt": _text(size), "truncate_prompt_tokens": 100},
    ),
    "ids to truncate": (
        _COMPLETE,
        20_000,
        2_000_000,
        lambda size: {"prompt": _ids(size), "truncate_prompt_tokens": 100},
    ),
    "characters for /tokenize": ("/tokenize", 20_000, 2**22, lambda size: {"prompt": _text(size)}),
    "values in an unknown field": (_COMPLETE, 20_000, 2_000_000, lambda size: {"prompt": "Hi", "other": _ids(size)}),
}
_POOLING: dict[str, tuple[str, int, int, Body]] = {
    "texts to embed": ("/v1/embeddings", 100, 16_384, lambda size: {"input": [_text(100)] * size}),
}


def generating() -> dict[str, list[dict[str, float]]]:
    with Server("cpu", _FLAGS, tiny("llama")) as server:
        return _measure_all(server, _GENERATING, _stream, {"max_tokens": 1})


def pooling() -> dict[str, list[dict[str, float]]]:
    """An embedder has no streams, so the pause is that between answers to a probe of its health."""
    flags = "--max-model-len 128 --max-num-batched-tokens 2048 --max-num-seqs 64 --enforce-eager --runner pooling"
    with Server("cpu", flags, tiny_pooler("bert")) as server:
        return _measure_all(server, _POOLING, _probes, {})


def _stream(client: Client) -> Iterator[None]:
    """It lasts longer than the client's patience, and is opened anew for each measurement."""
    body = {"prompt": prompt(5), "max_tokens": 4000, "ignore_eos": True, "return_token_ids": True, "stream": True}
    with client.http.stream("POST", _COMPLETE, json=body) as response:
        for _ in response.iter_lines():
            yield


def _probes(client: Client) -> Iterator[None]:
    while client.healthy():
        yield
        time.sleep(0.01)


def _measure_all(
    server: Server,
    cases: dict[str, tuple[str, int, int, Body]],
    beats: Callable[[Client], Iterator[None]],
    options: dict[str, object],
) -> dict[str, list[dict[str, float]]]:
    return {
        name: [
            {"size": size, **_measure(server, route, json.dumps({**body(size), **options}), beats(server))}
            for size in (usual, 10 * usual, most)
        ]
        for name, (route, usual, most, body) in cases.items()
    }


def _measure(server: Server, route: str, body: str, beats: Iterator[None]) -> dict[str, float]:
    """A status of 0 means that the client has left."""
    processes = server.child.family()
    sizes = [_resident(processes)]
    times = []
    is_over = threading.Event()

    def listen() -> None:
        with contextlib.closing(beats):
            for _ in beats:
                times.append(time.perf_counter())
                if is_over.is_set():
                    return

    def weigh() -> None:
        while not is_over.wait(0.02):
            sizes.append(_resident(processes))

    next(beats)
    threads = [threading.Thread(target=listen), threading.Thread(target=weigh)]
    for thread in threads:
        thread.start()
    started = time.perf_counter()
    status = 0
    with contextlib.suppress(httpx.ReadTimeout):
        headers = {"Content-Type": "application/json"}
        status = server.http.post(route, content=body, headers=headers, timeout=_PATIENCE).status_code
    seconds = time.perf_counter() - started
    time.sleep(1.5)  # for what follows an answer or a hang-up
    is_over.set()
    for thread in threads:
        thread.join()
    server.wait_until_idle()
    return {
        "status": status,
        "seconds": round(seconds, 2),
        "growth_mb": round((max(sizes) - sizes[0]) / 1e6),
        "longest_pause": round(max(later - earlier for earlier, later in pairwise([started, *times])), 2),
    }


def _resident(processes: list[psutil.Process]) -> int:
    return sum(process.memory_info().rss for process in processes)
