"""Reads a request's `kv_transfer_params`, by which a router joins a prefill server to a decode server."""

from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError
from vllm.config import VllmConfig
from vllm.sampling_params import SamplingParams

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.platform.connectors import NIXL, connector_of

NAME = "kv_transfer_params"
_Hex = Annotated[str, Field(pattern="^[0-9a-f]{32,64}$")]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Pages = Annotated[list[_Count], Field(min_length=1, max_length=1 << 20, fail_fast=True)]


class Lent(BaseModel):
    """It is what a prefill server has answered. Other fields are dropped."""

    remote_engine_id: _Hex
    remote_request_id: _Hex
    remote_prompt_digest: _Hex
    remote_host: Annotated[str, Field(pattern=r"^[A-Za-z0-9._:-]{1,253}$")]
    remote_port: Annotated[int, Field(ge=1, le=65535)]
    remote_block_ids: Annotated[list[_Pages], Field(min_length=1, max_length=1)]
    remote_prefill_cached_tokens: _Count | None = None  # which vLLM reports as the usage's cached tokens


def checked_extra_args(params: SamplingParams, config: VllmConfig) -> dict[str, Any] | None:
    """Gives all of the request's `extra_args` that the engine may see."""
    asked = (params.extra_args or {}).get(NAME)
    if not asked:
        return None
    if connector_of(config) != NIXL:
        raise refusal(NAME, f"needs a server that was started with the {NIXL}")
    if not isinstance(asked, dict):
        raise refusal(NAME, "must be an object")
    transfer = present(config.kv_transfer_config)
    lends = asked.get("do_remote_decode")
    borrows = asked.get("do_remote_prefill")
    if lends and borrows:
        raise refusal(NAME, "cannot ask for both do_remote_decode and do_remote_prefill")
    if (lends and not transfer.is_kv_producer) or (borrows and not transfer.is_kv_consumer):
        raise refusal(NAME, f"asks for what a server whose kv_role is {transfer.kv_role} does not do")
    if borrows:
        return {NAME: {**_lent(asked).model_dump(), "do_remote_prefill": True}}
    return {NAME: {"do_remote_decode": True}} if lends else None


def _lent(asked: dict[str, Any]) -> Lent:
    try:
        return Lent.model_validate(asked)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"must be passed on as a prefill server of vllm_gaudi gave them. {first['loc'][0]}: {first['msg']}"
        raise refusal(NAME, problem) from None
