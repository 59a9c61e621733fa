"""Reviews what `vllm serve` takes beside the engine's arguments."""

import argparse
import copy
import importlib
from collections.abc import Iterator

import vllm.envs
from vllm.exceptions import VLLMValidationError


def obstacles_of_command(args: argparse.Namespace) -> list[str]:
    obstacles = [*getattr(args, "bad_flags", ()), *_of_vllms_checks(args), *_of_parsers(args)]
    if getattr(args, "grpc", False) and (args.api_key or vllm.envs.VLLM_API_KEY):
        obstacles.append("--grpc asks for no key, so it cannot be used with --api-key or VLLM_API_KEY.")
    front_ends = args.api_server_count
    if args.headless and front_ends:
        obstacles.append(f"--headless --api-server-count {front_ends}: A headless server has none. Leave one out.")
    balances_itself = not (args.headless or args.data_parallel_rank is not None or args.data_parallel_external_lb)
    if front_ends is None and balances_itself and not args.data_parallel_hybrid_lb:
        front_ends = args.data_parallel_size
    if vllm.envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING and (front_ends or 0) > 1:
        obstacles.append("VLLM_ALLOW_RUNTIME_LORA_UPDATING: It needs a single front end. Pass --api-server-count 1.")
    return obstacles


def _of_vllms_checks(args: argparse.Namespace) -> Iterator[str]:
    from vllm_gaudi.plugin.compat import vllm_version

    mistakes = (OSError, TypeError, ValueError, VLLMValidationError)
    checks = importlib.import_module(vllm_version.serve_flags_module)
    try:
        checks.validate_chat_template(args.chat_template)
    except mistakes as error:
        yield f"--chat-template: {error.args[-1].rstrip('.')}. Mend the path, or leave it out."
    others = copy.copy(args)
    others.chat_template = None
    try:
        checks.validate_parsed_serve_args(others)
    except mistakes as error:
        yield str(error).removeprefix("Error: ")


def _of_parsers(args: argparse.Namespace) -> Iterator[str]:
    """A parser that a plugin's file brings is found only by a start."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    tools = args.enable_auto_tool_choice and not args.tool_parser_plugin and args.tool_call_parser
    reasoning = not args.reasoning_parser_plugin and args.reasoning_parser
    for flag, name, known in (
        ("--tool-call-parser", tools, ToolParserManager.list_registered()),
        ("--reasoning-parser", reasoning, ReasoningParserManager.list_registered()),
    ):
        if name and name not in known:
            yield f"{flag} {name}: vLLM has no such parser. Choose one of {', '.join(sorted(known))}."
