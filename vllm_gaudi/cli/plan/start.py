"""Goes through a start as far as warm-up, and says how it ended."""

import contextlib
import copy
import os
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore

from vllm_gaudi.cli.plan.accounts import Accounts
from vllm_gaudi.cli.plan.card import CardModel, PlannedCard
from vllm_gaudi.cli.plan.kernels import replace_the_bridges_kernels
from vllm_gaudi.cli.plan.worker import PlanError, PlannedExecutor, PlannedWorker
from vllm_gaudi.plugin.platform.media import allows
from vllm_gaudi.plugin.platform.platform import GaudiPlatform
from vllm_gaudi.plugin.platform.start_failure import lacks_room


@dataclass(frozen=True)
class Start:
    config: VllmConfig
    lack: str | None  # why it does not fit
    accounts: Accounts  # of the fullest card
    kv_cache_tokens: int
    snapshots: int
    shapes: int
    workers: list[PlannedWorker]


def leave_this_machines_device() -> None:
    """Has the platform use a planned card for the rest of this process."""
    GaudiPlatform.planned_device = PlannedCard
    GaudiPlatform.choose()
    replace_the_bridges_kernels()
    registry._run_in_subprocess = lambda fn: fn()  # which keeps a model's imports from a device, and takes long


def plan_start(engine_args: EngineArgs, card: CardModel) -> Start:
    """Raises whatever else a real start would be refused with."""
    with _any_cards():  # an alternative may need more than are visible
        config = config_without_weights(engine_args)
    _require_processor(config.model_config)
    executor = PlannedExecutor(config, card)
    engine: Any = SimpleNamespace(model_executor=executor, collective_rpc=executor.collective_rpc)
    lack = None
    snapshots = 0
    try:
        executor.collective_rpc("load_model")
        snapshots = getattr(EngineCore._initialize_kv_caches(engine, config), "snapshot_count", 0)
    except Exception as error:
        if not lacks_room(error):
            raise
        lack = str(error)
    workers = executor.workers
    weights_bytes = max(worker.weights_bytes for worker in workers)
    return Start(
        config=config,
        lack=lack,
        accounts=Accounts(weights_bytes=weights_bytes) if lack else _of_fullest(workers),
        kv_cache_tokens=0 if lack else config.cache_config.kv_cache_size_tokens or 0,
        snapshots=snapshots,
        shapes=max(worker.shapes for worker in workers),
        workers=workers,
    )


@contextlib.contextmanager
def _any_cards() -> Iterator[None]:
    visible = os.environ.pop("HABANA_VISIBLE_MODULES", "")
    try:
        yield
    finally:
        os.environ["HABANA_VISIBLE_MODULES"] = visible  # empty means unset


def _of_fullest(workers: list[PlannedWorker]) -> Accounts:
    return min((worker.accounts() for worker in workers), key=lambda accounts: accounts.unused_bytes)


def _require_processor(model: ModelConfig) -> None:
    media = model.multimodal_config
    if media is None or media.language_model_only:
        return
    try:
        MULTIMODAL_REGISTRY.get_processing_info(model).get_hf_processor()
    except Exception as error:
        raise PlanError(
            "Its tower's sizes follow from its processor, which needs the tokenizer's files and "
            "preprocessor_config.json or processor_config.json. Put them beside config.json, or plan the text model "
            f"with --language-model-only. Loading them gave {type(error).__name__}: {error}"
        ) from error


def config_without_weights(engine_args: EngineArgs) -> VllmConfig:
    """Gives the config of one replica, wherever its ranks run."""
    engine_args = copy.deepcopy(engine_args)
    has_ray = engine_args.distributed_executor_backend == "ray"
    if has_ray:  # which need not be installed here
        engine_args.distributed_executor_backend = None
    engine_args.reasoning_parser = ""  # which would open the tokenizer
    with _any_cards() if has_ray else contextlib.nullcontext():
        config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    media = config.model_config.multimodal_config
    if media and not allows(config.model_config, "image") and not config.model_config.is_encoder_decoder:
        media.language_model_only = True  # so that no processor is opened
    if not config.model_config.is_moe:  # whose replicas share its experts
        config.parallel_config.data_parallel_size = 1
    config.parallel_config.nnodes = 1
    config.load_config.load_format = "dummy"
    config.load_config.model_loader_extra_config = {}
    if config.speculative_config:
        config.speculative_config.draft_load_config = None  # so that the drafter is loaded as its target is
    config.model_config.enforce_eager = True
    return config
