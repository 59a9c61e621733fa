"""The least that a router for prefill and decode must do. In production, use llm-d's or vLLM's own."""

from typing import Any

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask

PREFILL_SECONDS = 120
PREFILL_ONLY = {
    "kv_transfer_params": {"do_remote_decode": True},
    "max_tokens": 1,
    "max_completion_tokens": 1,
    "min_tokens": 0,
    "n": 1,
    "stream": False,
    "stream_options": None,
}


def make_router(prefill_url: str, decode_url: str) -> FastAPI:
    router = FastAPI()
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    prefill = httpx.AsyncClient(base_url=prefill_url, timeout=PREFILL_SECONDS, limits=limits, trust_env=False)
    decode = httpx.AsyncClient(base_url=decode_url, timeout=None, limits=limits, trust_env=False)

    async def where_the_blocks_are(request: Request, body: dict[str, Any]) -> dict[str, Any] | None:
        """Without an answer, the decode server computes the prompt itself."""
        try:
            answer = await prefill.post(request.url.path, json={**body, **PREFILL_ONLY}, headers=_key_of(request))
            return answer.json().get("kv_transfer_params")
        except (httpx.TransportError, ValueError):
            return None

    @router.get("/health")
    @router.get("/v1/models")
    async def pass_on(request: Request) -> Response:
        return await _streamed(decode, request, None)

    @router.post("/v1/completions")
    @router.post("/v1/chat/completions")
    async def generate(request: Request, body: dict[str, Any]) -> Response:
        # This replaces any value of the client's, which could name a host of its choice.
        body["kv_transfer_params"] = await where_the_blocks_are(request, body)
        return await _streamed(decode, request, body)

    return router


async def _streamed(server: httpx.AsyncClient, request: Request, body: dict[str, Any] | None) -> Response:
    try:
        asked = server.build_request(request.method, request.url.path, json=body, headers=_key_of(request))
    except ValueError as error:
        return Response(str(error), 400)
    answer = await server.send(asked, stream=True)
    kind = answer.headers.get("content-type")
    return StreamingResponse(answer.aiter_bytes(), answer.status_code, None, kind, BackgroundTask(answer.aclose))


def _key_of(request: Request) -> dict[str, str]:
    return {name: value for name, value in request.headers.items() if name == "authorization"}
