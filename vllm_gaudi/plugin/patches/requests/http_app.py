"""Adds our middleware and our way of stopping to the server's app, and takes out what would harm the engine.

Neither version lets a platform do so.
"""

from fastapi import APIRouter, FastAPI
from starlette.requests import Request
from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest

from vllm_gaudi.plugin.frontend.body_check import PARSED_BODY, BodyCheck
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.frontend.stopping import stop_on_signals
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.entrypoints.serve:register_vllm_serve_api_routers")  # every way of building the app calls it first
def register_routers(original: Original, app: FastAPI) -> None:
    app.add_middleware(BodyCheck)  # the first one added runs last, so after authentication
    app.include_router(APIRouter(lifespan=stop_on_signals))
    original(app)


@patch("starlette.requests:Request.json")
async def parse_once(original: Original, request: Request) -> object:
    parsed = request.scope.pop(PARSED_BODY, None)
    if parsed is not None:
        request._json = parsed
    return await original(request)


@patch("vllm.entrypoints.serve.elastic_ep.api_router:attach_router")
def leave_out_scaling(original: Original, app: FastAPI) -> None:
    """Those routes would try to start more engines, and reset every metric as they fail."""


@patch("vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens")
async def refuse_processed_images(
    original: Original, serving: object, request: GenerateRequest, *args: object, **kwargs: object
) -> object:
    """A client's tensors, places and hashes would reach the tower and the shared caches unchecked."""
    if request.features:
        raise refusal("features", "is not supported by vllm_gaudi. Send the images themselves to /v1/chat/completions")
    return await original(serving, request, *args, **kwargs)
