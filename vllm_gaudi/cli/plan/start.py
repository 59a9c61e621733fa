"""Goes through a start as far as warm-up, and says how it ended."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.models import registry
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore

from vllm_gaudi.cli.plan.card import CardModel, PlannedCard
from vllm_gaudi.cli.plan.kernels import replace_the_bridges_kernels
from vllm_gaudi.cli.plan.worker import PlannedExecutor, PlannedWorker
from vllm_gaudi.plugin.platform.platform import GaudiPlatform
from vllm_gaudi.plugin.platform.start_failure import lacks_room


@dataclass(frozen=True)
class Start:
    """Bytes are those of the card that holds most of them."""

    config: VllmConfig
    lack: str | None  # why it does not fit
    weights_bytes: int
    step_bytes: int
    kv_cache_bytes: int
    kv_cache_tokens: int
    state_bytes: int
    snapshot_bytes: int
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
    config = _config_without_weights(engine_args)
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
    return Start(
        config=config,
        lack=lack,
        weights_bytes=max(worker.weights_bytes for worker in workers),
        step_bytes=max(worker.hardware.step_bytes for worker in workers),
        kv_cache_bytes=max(worker.cache_bytes for worker in workers),
        kv_cache_tokens=0 if lack else config.cache_config.kv_cache_size_tokens or 0,
        state_bytes=0 if lack else max(worker.state_bytes for worker in workers),
        snapshot_bytes=0 if lack else max(worker.snapshot_bytes for worker in workers),
        snapshots=snapshots,
        shapes=max(worker.shapes for worker in workers),
        workers=workers,
    )


def _config_without_weights(engine_args: EngineArgs) -> VllmConfig:
    """Gives the config of one replica, wherever its ranks run."""
    engine_args = copy.deepcopy(engine_args)
    if engine_args.distributed_executor_backend == "ray":  # which need not be installed here
        engine_args.distributed_executor_backend = None
    config = engine_args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if not config.model_config.is_moe:  # whose replicas share its experts
        config.parallel_config.data_parallel_size = 1
    config.parallel_config.nnodes = 1
    config.load_config.load_format = "dummy"
    config.load_config.model_loader_extra_config = {}
    if config.speculative_config:
        config.speculative_config.draft_load_config = None  # so that the drafter is loaded as its target is
    config.model_config.enforce_eager = True
    return config
