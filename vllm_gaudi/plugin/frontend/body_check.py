"""Holds the JSON body of a request on any route to the limits, before vLLM reads it."""

import asyncio
import json
import traceback
from http import HTTPStatus

from pydantic import TypeAdapter, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from vllm.exceptions import VLLMValidationError

from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.refusal import refusal

PARSED_BODY = "vllm_gaudi.parsed_body"  # in the request's scope

_QUICK_BYTES = 2**16  # a larger body is checked on a thread
_INTEGER = TypeAdapter(int)
_NAMES = ("model", "request_id", "lora_name", "lora_path", "previous_response_id")
_QUERIES = ("query", "queries", "text_1", "data_1")  # a lone one is joined to each document
# The fields that may hold several prompts, and the types of an entry that is a whole prompt.
_PROMPTS: dict[str, tuple[type, ...]] = {
    "prompt": (str, list),
    "messages": (list,),
    "input": (str, list),
    **dict.fromkeys((*_QUERIES, "documents", "items", "texts", "inputs", "images", "text_2", "data_2"), (str, dict)),
}
# The functions of FastAPI and vLLM that do nothing but read a body. They trust more of its form than was checked.
_READERS = {"request_body_to_args", "construct_input_messages", "parse_chat_messages_async", "parse_chat_messages"}


class BodyCheck:
    """It is ASGI middleware."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["method"] != "POST":
            await self.app(scope, receive, send)
            return
        try:
            body = await _read(Request(scope, receive))
            scope[PARSED_BODY] = _check(body) if len(body) < _QUICK_BYTES else await asyncio.to_thread(_check, body)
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
            problem = f"has a field of the wrong form: {repr(error)[:300]}"
            await _bad_request(refusal("body", problem))(scope, receive, send)


def _raised_while_reading(error: Exception) -> bool:
    return any(frame.f_code.co_name in _READERS for frame, _ in traceback.walk_tb(error.__traceback__))


async def _read(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_BODY_BYTES:
            raise refusal("body", f"may take at most {limits.MAX_BODY_BYTES} bytes")
    return bytes(body)


def _check(body: bytes) -> object:
    """Returns the body's value, or None if it is not JSON."""
    try:
        text = body.decode(json.detect_encoding(body), "surrogatepass")
    except UnicodeDecodeError:
        return None
    parsed = limits.check_json_text("body", text)
    if isinstance(parsed, dict):
        inner = parsed.get("sampling_params")  # the token route has its options there
        fields = {**parsed, **inner} if isinstance(inner, dict) else parsed
        for name in _NAMES:
            limits.check_name(name, parsed.get(name))
        limits.check_lists(fields)
        _check_messages(fields)
        _check_copies(fields)
        if fields.get("return_token_strs") and len(body) > limits.MAX_BYTES_FOR_TOKEN_STRINGS:
            raise refusal("body", f"may take at most {limits.MAX_BYTES_FOR_TOKEN_STRINGS} bytes with return_token_strs")
    return parsed


def _check_messages(fields: dict[str, object]) -> None:
    """They are read on the event loop, where every stream waits for them."""
    for name in ("messages", "input"):
        entries = fields.get(name)
        chats = entries if isinstance(entries, list) else []
        messages = (message for chat in chats for message in (chat if _is_chat(chat) else [chat]))
        if sum(isinstance(message, dict) for message in messages) > limits.MAX_MESSAGES:
            raise refusal(name, f"may hold at most {limits.MAX_MESSAGES} messages")


def _is_chat(entry: object) -> bool:
    return isinstance(entry, list) and bool(entry) and isinstance(entry[0], dict)


def _check_copies(fields: dict[str, object]) -> None:
    choices = _count_choices(fields)
    if choices > limits.MAX_CHOICES:
        raise refusal("n", f"may be at most {limits.MAX_CHOICES}")
    sequences = choices * _count_prompts(fields)
    if sequences > limits.MAX_SEQUENCES:
        raise refusal("n", f"times the number of prompts or inputs may be at most {limits.MAX_SEQUENCES}")
    if sequences < 2:
        return
    options = {name: value for name, value in fields.items() if name not in (*_PROMPTS, "token_ids", "sampling_params")}
    lone_queries = [fields[name] for name in _QUERIES if name in fields and _count_prompts({name: fields[name]}) == 1]
    copied = sequences * (_size(options) + sum(map(_size, lone_queries)))
    if choices > 1:
        copied += choices * _size(fields.get("prompt"))
    if copied > limits.MAX_COPIED_BYTES:
        problem = f"may take at most {limits.MAX_COPIED_BYTES} bytes if written out for each prompt and choice"
        raise refusal("body", problem)


def _count_choices(fields: dict[str, object]) -> int:
    try:
        return _INTEGER.validate_python(fields.get("n"))  # as vLLM reads it, so "8" counts as 8
    except ValidationError:
        return 1


def _count_prompts(fields: dict[str, object]) -> int:
    prompts = 1
    for name, one_prompt in _PROMPTS.items():
        batch = fields.get(name)
        if isinstance(batch, list) and batch and isinstance(batch[0], one_prompt):
            prompts = max(prompts, len(batch))
    return prompts


def _size(value: object) -> int:
    return len(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def _bad_request(error: VLLMValidationError) -> JSONResponse:
    status = HTTPStatus.BAD_REQUEST
    details = {"message": error.args[0], "type": "BadRequestError", "param": error.parameter, "code": status}
    return JSONResponse({"error": details}, status)
