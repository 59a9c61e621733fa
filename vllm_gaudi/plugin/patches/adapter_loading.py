"""Sends every use of a LoRA adapter through `frontend.adapters`.

Target: `add_request` and the four LoRA methods of `LLMEngine` and `AsyncLLM`; the server's loading, resolving and
    unloading.
Reason: vLLM leaves an adapter to be read within a step, where an error kills the engine. It changes the weights of
    running requests on a reload, never tells a worker of an unload, and answers a bad adapter with a 500.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM reads adapters before admission, and tells their versions apart.
"""

import asyncio
import functools
from http import HTTPStatus
from typing import Any

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_gaudi.plugin.frontend.adapters import REFUSED, Bound, Update, adapters_of

_RPC = "update_adapters"


def apply() -> None:
    if getattr(LLMEngine.add_request, "gaudi_patch", False):
        return
    _patch_offline()
    _patch_async()
    _patch_server()
    LLMEngine.add_request.gaudi_patch = True


def _patch_offline() -> None:
    original = vars(LLMEngine)["add_request"]

    def load(engine: Any, asked: Any) -> Any:
        adapters = adapters_of(engine)
        return adapters.note(asked, engine.collective_rpc(_RPC, args=tuple(adapters.update(asked))))

    @functools.wraps(original)
    def add_request(
        self: Any,
        request_id: str,
        prompt: Any,
        params: Any,
        arrival_time: Any = None,
        lora_request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if asked := _asked(prompt, lora_request):
            lora_request = _put(prompt, adapters_of(self).find(asked) or load(self, asked))
        return original(self, request_id, prompt, params, arrival_time, lora_request, *args, **kwargs)

    def remove_lora(self: Any, lora_id: int) -> bool:
        adapters = adapters_of(self)
        if not adapters.remove(lora_id):
            return False
        self.collective_rpc(_RPC, args=tuple(adapters.update(None)))
        return True

    LLMEngine.add_request = add_request
    LLMEngine.add_lora = lambda self, lora_request: bool(load(self, lora_request))
    LLMEngine.remove_lora = remove_lora
    LLMEngine._register_lora = lambda self, lora_request: None  # 0.35.0 would refuse equal weights under two names
    LLMEngine.list_loras = lambda self: set(adapters_of(self).by_id)
    LLMEngine.pin_lora = lambda self, lora_id: adapters_of(self).pin(lora_id)


def _patch_async() -> None:
    original = vars(AsyncLLM)["add_request"]

    async def load(engine: Any, asked: Any) -> Any:
        adapters = adapters_of(engine)
        async with adapters.lock:
            return adapters.note(asked, await _update_every_replica(engine, adapters.update(asked)))

    @functools.wraps(original)
    async def add_request(
        self: Any,
        request_id: str,
        prompt: Any,
        params: Any,
        arrival_time: Any = None,
        lora_request: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if asked := _asked(prompt, lora_request):
            lora_request = _put(prompt, adapters_of(self).find(asked) or await load(self, asked))
        return await original(self, request_id, prompt, params, arrival_time, lora_request, *args, **kwargs)

    async def add_lora(self: Any, lora_request: Any) -> bool:
        return bool(await load(self, lora_request))

    async def remove_lora(self: Any, lora_id: int) -> bool:
        adapters = adapters_of(self)
        async with adapters.lock:
            if not adapters.remove(lora_id):
                return False
            await _update_every_replica(self, adapters.update(None))
        return True

    async def list_loras(self: Any) -> set[int]:
        return set(adapters_of(self).by_id)

    async def pin_lora(self: Any, lora_id: int) -> bool:
        return adapters_of(self).pin(lora_id)

    for method in (add_request, add_lora, remove_lora, list_loras, pin_lora):
        setattr(AsyncLLM, method.__name__, method)


async def _update_every_replica(engine: Any, update: Update) -> list[Any]:
    """`collective_rpc` would give only the first replica's answers."""
    client = engine.engine_core
    calls = (
        client._call_utility_async("collective_rpc", _RPC, None, tuple(update), None, engine=replica)
        for replica in client.core_engines
    )
    return [reply for replies in await asyncio.gather(*calls) for reply in replies]


def _patch_server() -> None:
    original_load = vars(OpenAIServingModels)["load_lora_adapter"]
    original_unload = vars(OpenAIServingModels)["unload_lora_adapter"]
    original_resolve = vars(OpenAIServingModels)["resolve_lora"]

    def bind(models: Any, name: str) -> Any:
        if not isinstance(models.lora_requests[name], Bound):
            models.lora_requests[name] = adapters_of(models.engine_client).bind(models.lora_requests[name])
        return models.lora_requests[name]

    @functools.wraps(original_load)
    async def load_lora_adapter(self: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        response = await original_load(self, request, *args, **kwargs)
        if isinstance(response, str):
            bind(self, request.lora_name)
        elif response.error.message.startswith(REFUSED):
            response.error.code = HTTPStatus.BAD_REQUEST.value
            response.error.type = "BadRequestError"
        return response

    @functools.wraps(original_unload)
    async def unload_lora_adapter(self: Any, request: Any) -> Any:
        lora_id = getattr(self.lora_requests.get(request.lora_name), "lora_int_id", None)
        response = await original_unload(self, request)
        if lora_id and isinstance(response, str):
            await self.engine_client.remove_lora(lora_id)
        return response

    @functools.wraps(original_resolve)
    async def resolve_lora(self: Any, lora_name: str) -> Any:
        response = await original_resolve(self, lora_name)
        return bind(self, lora_name) if isinstance(response, LoRARequest) else response

    for method in (load_lora_adapter, unload_lora_adapter, resolve_lora):
        setattr(OpenAIServingModels, method.__name__, method)


def _asked(prompt: Any, lora_request: Any) -> Any:
    return prompt.lora_request if isinstance(prompt, EngineCoreRequest) else lora_request


def _put(prompt: Any, loaded: Any) -> Any:
    if isinstance(prompt, EngineCoreRequest):
        prompt.lora_request = loaded
    return loaded
