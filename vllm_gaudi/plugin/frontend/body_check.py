"""Holds the JSON body of a request on any route to the limits, before vLLM reads it."""

import traceback
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal

_INTEGER = TypeAdapter(int)
# The functions of FastAPI and vLLM that do nothing but read a body. They trust more of its form than was checked.
_READERS = {"request_body_to_args", "construct_input_messages", "parse_chat_messages_async", "parse_chat_messages"}


class BodyCheck:
    """ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self.app(scope, receive, send)
            return
        try:
            body = await _read(Request(scope, receive))
            _check(body)
        except ClientDisconnect:
            return
        except VLLMValidationError as error:
            await _bad_request(error)(scope, receive, send)
            return
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        try:
            await self.app(scope, receive_again, send)
        except (AssertionError, AttributeError, LookupError, RecursionError) as error:
            if not _raised_while_reading(error):
                raise
            await _bad_request(refusal("body", f"has a field of the wrong form: {error!r}"))(scope, receive, send)


def _raised_while_reading(error: Exception) -> bool:
    return any(frame.f_code.co_name in _READERS for frame, _ in traceback.walk_tb(error.__traceback__))


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_BODY_BYTES:
            raise refusal("body", f"may take at most {limits.MAX_BODY_BYTES} bytes")
    return bytes(body)


def _check(body: bytes) -> None:
    fields = limits.check_json_text("body", body)
    if isinstance(fields, dict):
        limits.check_lists(fields)
        if _count_sequences(fields) > limits.MAX_SEQUENCES:
            raise refusal("n", f"times the number of prompts may be at most {limits.MAX_SEQUENCES}")


def _count_sequences(fields: dict[str, Any]) -> int:
    try:
        choices = _INTEGER.validate_python(fields.get("n"))  # as vLLM reads it, so "8" counts as 8
    except ValidationError:
        choices = 1
    prompts = 1
    for name, one_prompt in (("prompt", (str, list)), ("messages", (list,))):
        batch = fields.get(name)
        if isinstance(batch, list) and batch and isinstance(batch[0], one_prompt):
            prompts = max(prompts, len(batch))
    return prompts * choices


def _bad_request(error: VLLMValidationError) -> JSONResponse:
    status = HTTPStatus.BAD_REQUEST
    details = {"message": error.args[0], "type": "BadRequestError", "param": error.parameter, "code": status}
    return JSONResponse({"error": details}, status)
