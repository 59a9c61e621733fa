import asyncio
from types import SimpleNamespace

import pytest


def scenario():
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.async_llm import AsyncLLM

    from vllm_gaudi.plugin.frontend.guarded_grammar import FAULT
    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import grammar_wait

    events = []

    async def generate(self, reason, params):
        events.append(params.structured_outputs)
        try:
            yield SimpleNamespace(outputs=[SimpleNamespace(finish_reason="error", stop_reason=reason)])
        finally:
            events.append("closed")

    async def check_async(grammar):
        return f"tried {grammar}"

    AsyncLLM.generate = generate
    install(grammar_wait)
    engine = SimpleNamespace(input_processor=SimpleNamespace(gaudi_trials=SimpleNamespace(check_async=check_async)))
    params = SimpleNamespace(structured_outputs="regex")

    async def ask(reason, **options):
        return [result async for result in AsyncLLM.generate(engine, reason, params, **options)]

    assert len(asyncio.run(ask(None))) == 1  # the engine's own error stays one
    with pytest.raises(VLLMValidationError, match="stuck"):
        asyncio.run(ask(FAULT + "stuck"))
    with pytest.raises(VLLMValidationError, match="chat_template_kwargs"):
        asyncio.run(ask(None, reasoning_parser_kwargs={"a": 2**64}))
    return events


def test_the_engine_gets_the_tried_grammar_and_its_fault_is_a_refusal(in_vllm):
    assert in_vllm(scenario) == ["tried regex", "closed"] * 2
