"""Guards each grammar that the engine compiles.

In both versions a grammar that reaches a dead end gets a 500, one that raises kills the engine, and an ambiguous one
can slow every step without bound. A finished grammar also allows only the tokenizer's end token, in 0.26.0 with any
library and in 0.36.0 with some.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Mapping

from vllm.v1.request import Request
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.structured_output.backend_types import StructuredOutputBackend

from vllm_gaudi.plugin.compat.settled import of_type, present
from vllm_gaudi.plugin.frontend.guarded_grammar import GuardedGrammar
from vllm_gaudi.plugin.patches.patch import Original, patch

_MANAGER = "vllm.v1.structured_output:StructuredOutputManager"


@patch(f"{_MANAGER}._create_grammar", on_0_26=True)
def create_by_manager(original: Original, manager: StructuredOutputManager, request: Request) -> GuardedGrammar:
    return _guarded(request, manager, lambda: original(manager, request))


@patch(f"{_MANAGER}._create_grammar", on_0_26=False)
def create_by_backend(original: Original, request: Request, backend: StructuredOutputBackend) -> GuardedGrammar:
    return _guarded(request, backend, lambda: original(request, backend))


def _guarded(
    request: Request, compiler: StructuredOutputManager | StructuredOutputBackend, create: Callable[[], object]
) -> GuardedGrammar:
    report = functools.partial(setattr, weakref.proxy(request), "stop_reason")
    guarded = GuardedGrammar(None, compiler.vllm_config.model_config.get_vocab_size(), report)
    guarded.end_with_any_of(present(request.sampling_params).all_stop_token_ids, compiler.tokenizer.eos_token_id)
    try:
        guarded.grammar = create()
    except Exception as error:
        guarded.fault = str(error) or type(error).__name__
    return guarded


@patch(f"{_MANAGER}.grammar_bitmask")
def grammar_bitmask(
    original: Original,
    manager: StructuredOutputManager,
    requests: Mapping[str, Request],
    request_ids: list[str],
    drafts: Mapping[str, list[int]],
) -> object:
    with contextlib.ExitStack() as stack:
        for request_id in drafts.keys() & request_ids:
            grammar = present(requests[request_id].structured_output_request).grammar
            stack.enter_context(of_type(grammar, GuardedGrammar).looking_ahead())
        return original(manager, requests, request_ids, drafts)
