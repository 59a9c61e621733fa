"""Sends every use of a LoRA adapter through `frontend.adapters`.

Both versions leave an adapter to be read within a step, where an error kills the engine. They change the weights of
running requests on a reload, never tell a worker of an unload, and answer a bad adapter with a 500.
"""

import asyncio
from http import HTTPStatus
from typing import cast

from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.lora.protocol import LoadLoRAAdapterRequest, UnloadLoRAAdapterRequest
from vllm.lora.request import LoRARequest
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_gaudi.plugin.frontend.adapters import REFUSED, Bound, Loaded, adapters_of, require_fit_name
from vllm_gaudi.plugin.patches.patch import Original, patch

_UPDATE = "update_adapters"
_COLLECT = "collect_adapter"
_SECONDS_BETWEEN_LOOKS = 0.05
_OFFLINE = "vllm.v1.engine.llm_engine:LLMEngine"
_ONLINE = "vllm.v1.engine.async_llm:AsyncLLM"
_SERVER = "vllm.entrypoints.openai.models.serving:OpenAIServingModels"


@patch(f"{_OFFLINE}.add_request")
def add_request(
    original: Original,
    engine: LLMEngine,
    request_id: str,
    prompt: object,
    params: object,
    arrival_time: float | None = None,
    lora_request: LoRARequest | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    if asked := _asked(prompt, lora_request):
        lora_request = _put(prompt, adapters_of(engine).find(asked) or _load(engine, asked))
    return original(engine, request_id, prompt, params, arrival_time, lora_request, *args, **kwargs)


@patch(f"{_OFFLINE}.add_lora")
def add_lora(original: Original, engine: LLMEngine, lora_request: LoRARequest) -> bool:
    return bool(_load(engine, lora_request))


@patch(f"{_OFFLINE}.remove_lora")
def remove_lora(original: Original, engine: LLMEngine, lora_id: int) -> bool:
    adapters = adapters_of(engine)
    if not adapters.remove(lora_id):
        return False
    engine.collective_rpc(_UPDATE, args=tuple(adapters.update(None)))
    return True


@patch(f"{_OFFLINE}.list_loras")
def list_loras(original: Original, engine: LLMEngine) -> set[int]:
    return set(adapters_of(engine).by_id)


@patch(f"{_OFFLINE}.pin_lora")
def pin_lora(original: Original, engine: LLMEngine, lora_id: int) -> bool:
    return adapters_of(engine).pin(lora_id)


@patch(f"{_OFFLINE}._register_lora", on_0_26=False)
def register_lora(original: Original, engine: LLMEngine, lora_request: LoRARequest) -> None:
    """vLLM would refuse equal weights under two names."""


def _load(engine: LLMEngine, asked: LoRARequest) -> Loaded:
    adapters = adapters_of(engine)
    engine.collective_rpc(_UPDATE, args=tuple(adapters.update(asked)))
    return adapters.note(asked, engine.collective_rpc(_COLLECT, kwargs={"wait": True}))


@patch(f"{_ONLINE}.add_request")
async def add_request_online(
    original: Original,
    engine: AsyncLLM,
    request_id: str,
    prompt: object,
    params: object,
    arrival_time: float | None = None,
    lora_request: LoRARequest | None = None,
    *args: object,
    **kwargs: object,
) -> object:
    if asked := _asked(prompt, lora_request):
        lora_request = _put(prompt, adapters_of(engine).find(asked) or await _load_online(engine, asked))
    return await original(engine, request_id, prompt, params, arrival_time, lora_request, *args, **kwargs)


@patch(f"{_ONLINE}.add_lora")
async def add_lora_online(original: Original, engine: AsyncLLM, lora_request: LoRARequest) -> bool:
    return bool(await _load_online(engine, lora_request))


@patch(f"{_ONLINE}.remove_lora")
async def remove_lora_online(original: Original, engine: AsyncLLM, lora_id: int) -> bool:
    adapters = adapters_of(engine)
    async with adapters.lock:
        if not adapters.remove(lora_id):
            return False
        await _call_every_replica(engine, _UPDATE, *adapters.update(None))
    return True


@patch(f"{_ONLINE}.list_loras")
async def list_loras_online(original: Original, engine: AsyncLLM) -> set[int]:
    return set(adapters_of(engine).by_id)


@patch(f"{_ONLINE}.pin_lora")
async def pin_lora_online(original: Original, engine: AsyncLLM, lora_id: int) -> bool:
    return adapters_of(engine).pin(lora_id)


async def _load_online(engine: AsyncLLM, asked: LoRARequest) -> Loaded:
    adapters = adapters_of(engine)
    async with adapters.lock:
        await _call_every_replica(engine, _UPDATE, *adapters.update(asked))
        while None in (replies := await _call_every_replica(engine, _COLLECT)):
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return adapters.note(asked, replies)


async def _call_every_replica(engine: AsyncLLM, method: str, *args: object) -> list[int | str | None]:
    """`collective_rpc` would give only the first replica's answers."""
    client = engine.engine_core
    calls = (
        client._call_utility_async("collective_rpc", method, None, args, None, engine=replica)
        for replica in client.core_engines
    )
    return [reply for replies in await asyncio.gather(*calls) for reply in replies]


@patch(f"{_SERVER}.load_lora_adapter")
async def load_by_name(
    original: Original, models: OpenAIServingModels, request: LoadLoRAAdapterRequest, *args: object, **kwargs: object
) -> object:
    require_fit_name(request.lora_name, [path.name for path in models.base_model_paths])
    response = await original(models, request, *args, **kwargs)
    if isinstance(response, str):
        _bind(models, request.lora_name)
    elif response.error.message.startswith(REFUSED):
        response.error.code = HTTPStatus.BAD_REQUEST.value
        response.error.type = "BadRequestError"
    return response


@patch(f"{_SERVER}.unload_lora_adapter")
async def unload_by_name(original: Original, models: OpenAIServingModels, request: UnloadLoRAAdapterRequest) -> object:
    lora_id = getattr(models.lora_requests.get(request.lora_name), "lora_int_id", None)
    response = await original(models, request)
    if lora_id and isinstance(response, str):
        await cast(AsyncLLM, models.engine_client).remove_lora(lora_id)
    return response


@patch(f"{_SERVER}.resolve_lora")
async def resolve_by_name(original: Original, models: OpenAIServingModels, lora_name: str) -> object:
    response = await original(models, lora_name)
    return _bind(models, lora_name) if isinstance(response, LoRARequest) else response


def _bind(models: OpenAIServingModels, name: str) -> LoRARequest:
    if not isinstance(models.lora_requests[name], Bound):
        models.lora_requests[name] = adapters_of(models.engine_client).bind(models.lora_requests[name])
    return models.lora_requests[name]


def _asked(prompt: object, lora_request: LoRARequest | None) -> LoRARequest | None:
    return prompt.lora_request if isinstance(prompt, EngineCoreRequest) else lora_request


def _put(prompt: object, loaded: Loaded) -> Loaded:
    if isinstance(prompt, EngineCoreRequest):
        prompt.lora_request = loaded
    return loaded
