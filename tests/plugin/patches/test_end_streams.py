import asyncio
from types import SimpleNamespace

import pytest


def scenario():
    from vllm.v1.engine.async_llm import AsyncLLM

    from vllm_gaudi.plugin.patches import end_streams

    AsyncLLM.shutdown = lambda self: None
    end_streams.apply()
    end_streams.apply()
    errors = []

    async def serve():
        outputs = SimpleNamespace(propagate_error=errors.append)
        engine = SimpleNamespace(output_handler=asyncio.current_task(), output_processor=outputs, errored=False)
        await asyncio.to_thread(AsyncLLM.shutdown, engine)

    asyncio.run(serve())
    del AsyncLLM.shutdown
    with pytest.raises(KeyError):
        end_streams.apply()
    return [f"{type(error).__name__}: {error}" for error in errors]


def test_open_requests_get_one_error(in_vllm):
    assert in_vllm(scenario) == ["EngineDeadError: The server is shutting down."]
