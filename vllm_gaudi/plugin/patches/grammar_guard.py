"""Guards each grammar that the engine compiles.

Target: `StructuredOutputManager._create_grammar` and `grammar_bitmask`.
Reason: a grammar that reaches a dead end gets a 500, one that raises kills the engine, and an ambiguous one can slow
    every step without bound.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM ends such a request itself, as the client's error.
"""

import contextlib
import functools
import weakref
from typing import Any

from vllm.v1.structured_output import StructuredOutputManager

from vllm_gaudi.plugin.compat import installed
from vllm_gaudi.plugin.frontend.guarded_grammar import GuardedGrammar


def apply() -> None:
    original = vars(StructuredOutputManager)["_create_grammar"]
    original_bitmask = vars(StructuredOutputManager)["grammar_bitmask"]
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def _create_grammar(self: Any, request: Any, *args: Any) -> GuardedGrammar:
        report = functools.partial(setattr, weakref.proxy(request), "stop_reason")
        guarded = GuardedGrammar(None, self.vllm_config.model_config.get_vocab_size(), report)
        try:
            guarded.grammar = original.__get__(self)(request, *args)  # a static method in some versions
        except Exception as error:
            guarded.fault = str(error) or type(error).__name__
        return guarded

    @functools.wraps(original_bitmask)
    def grammar_bitmask(
        self: Any, requests: Any, request_ids: list[str], drafts: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with contextlib.ExitStack() as stack:
            for request_id in drafts.keys() & request_ids:
                stack.enter_context(requests[request_id].structured_output_request.grammar.looking_ahead())
            return original_bitmask(self, requests, request_ids, drafts, *args, **kwargs)

    _create_grammar.gaudi_patch = True  # type: ignore[attr-defined]
    StructuredOutputManager._create_grammar = _create_grammar
    if installed.serves_speculation:
        StructuredOutputManager.grammar_bitmask = grammar_bitmask
