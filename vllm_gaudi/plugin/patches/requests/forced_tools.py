"""Enforces a required or named tool call with every tool parser.

In both versions some parsers, such as Gemma 4's, set no grammar for it, so the model may answer in prose. Such a
request is then held to the tools' JSON schema, and read back, as it is with vLLM's plainest parser.
"""

from typing import TypeAlias

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.parser.abstract_parser import DelegatingParser
from vllm.tool_parsers import ToolParser

from vllm_gaudi.plugin.patches.patch import Original, patch

_PARSER = "vllm.parser.abstract_parser:DelegatingParser"

Request: TypeAlias = ChatCompletionRequest | ResponsesRequest


@patch(f"{_PARSER}.adjust_request")
def adjust_request(original: Original, parser: DelegatingParser, request: Request) -> Request:
    own_grammar = request.structured_outputs
    request = original(parser, request)
    has_tag = own_grammar is not None and own_grammar.structural_tag  # as a subclass may have given it
    if _is_forced_on_its_own_format(parser, request) and request.structured_outputs is own_grammar and not has_tag:
        request.structured_outputs = None
        return ToolParser(parser.model_tokenizer, request.tools).adjust_request(request)
    return request


@patch(f"{_PARSER}.parse")
def parse(
    original: Original, parser: DelegatingParser, model_output: str, request: Request, *args: object, **kwargs: object
) -> object:
    _expect_json_if_forced(parser, request)
    return original(parser, model_output, request, *args, **kwargs)


@patch(f"{_PARSER}.parse_delta")
def parse_delta(
    original: Original,
    parser: DelegatingParser,
    delta_text: str,
    delta_token_ids: list[int],
    request: Request,
    *args: object,
    **kwargs: object,
) -> object:
    _expect_json_if_forced(parser, request)
    return original(parser, delta_text, delta_token_ids, request, *args, **kwargs)


def _is_forced_on_its_own_format(parser: DelegatingParser, request: Request) -> bool:
    if parser._tool_parser is None or parser._tool_parser.supports_required_and_named:
        return False
    forced = request.tool_choice == "required" or getattr(request.tool_choice, "type", None) == "function"
    return forced and bool(request.tools)  # a batch of chats forces nothing, and has no such field


def _expect_json_if_forced(parser: DelegatingParser, request: Request) -> None:
    """The parser that reads an answer is not the one that has adjusted its request."""
    if not _is_forced_on_its_own_format(parser, request):
        return
    grammar = request.structured_outputs
    if grammar is None or grammar.json is not None:  # /v1/responses has its schema elsewhere
        parser._tool_parser = ToolParser(parser.model_tokenizer, request.tools)  # type: ignore[arg-type]
        parser._engine_based = False
        parser._stream_state.engine_based = False
