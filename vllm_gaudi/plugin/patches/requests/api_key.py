"""Asks for the key of --api-key on every route but those of probes and scrapers.

Both versions guard only a few prefixes, which leaves /invocations, /pooling, /tokenize and others open.
"""

from collections.abc import Awaitable
from http import HTTPStatus
from typing import Protocol

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.routing import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.patches.patch import Original, patch

OPEN_PATHS = ("/health", "/ping", "/metrics")


class KeyMiddleware(Protocol):
    app: ASGIApp

    def verify_token(self, headers: Headers) -> bool: ...


@patch(f"{vllm_version.key_middleware}:AuthenticationMiddleware.__call__")
def guard(original: Original, middleware: KeyMiddleware, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
    if _is_open(scope) or middleware.verify_token(Headers(scope=scope)):
        return middleware.app(scope, receive, send)
    return JSONResponse({"error": "Unauthorized"}, HTTPStatus.UNAUTHORIZED)(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    """A browser asks with OPTIONS, and without the key, whether it may send the key."""
    if scope["type"] == "lifespan" or scope.get("method") == "OPTIONS":
        return True
    return get_route_path(scope).removesuffix("/") in OPEN_PATHS
