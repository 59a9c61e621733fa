"""Lists the variables that the plugin sets for vLLM and for the bridge. A value set by the user wins where it can."""

import os
from functools import partial
from importlib import metadata
from typing import TYPE_CHECKING

import vllm.envs

from vllm_gaudi.config.ignored import IGNORED
from vllm_gaudi.config.lazy_mode import leave_lazy_mode
from vllm_gaudi.config.settings import Settings, current_settings
from vllm_gaudi.device.bridge import bridge_installed, bridge_version, card_types, old_software_warning
from vllm_gaudi.device.host import make_fork_safe
from vllm_gaudi.errors import StartupError
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.platform.media import allows

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

BRIDGE_DEFAULTS = {
    "PT_HPU_LAZY_MODE": "0",
    "PT_HPU_WEIGHT_SHARING": "0",
    "PT_HPU_ENABLE_SYNAPSE_INPUT_REUSE": "0",  # see `compile_options`; this also reaches software before 1.24
    "FUSER_ENABLE_MULTI_THREADED_INVOCATIONS": "1",  # as Intel's plugin does, to compile sooner
}


VLLM_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENGINE_READY_TIMEOUT_S": str(24 * 3600),  # several front ends would give up on a warm-up of ten minutes
}

# vLLM 0.36.0 sizes these for its own samplers. Ours takes longer lists, so `frontend.limits` bounds them instead.
_LIST_LIMITS = (
    "VLLM_MAX_STOP_STRINGS",
    "VLLM_MAX_STOP_TOKEN_IDS",
    "VLLM_MAX_NUM_BAD_WORDS",
    "VLLM_MAX_BAD_WORDS_TOTAL_TOKENS",
)


def prepare_imports() -> None:
    """Sets what vLLM's modules read once, as they are imported."""
    for name in _LIST_LIMITS:
        if name in vllm.envs.environment_variables:
            os.environ.setdefault(name, str(2**30))
    # Both hide every GPU. vLLM takes the first to mean that one will come, and gives some towers Triton's kernels.
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def prepare_bridge() -> None:
    """It must be called before the bridge is imported."""
    leave_lazy_mode()
    if bridge_installed():
        for name, value in BRIDGE_DEFAULTS.items():
            os.environ.setdefault(name, value)


def prepare_vllm(device: str) -> None:
    """It must be called before vLLM's config is built."""
    from vllm_gaudi.plugin.compat import vllm_version

    os.environ.update(vllm_version.required_environment)
    os.environ["VLLM_DISABLE_SHARED_EXPERTS_STREAM"] = "1"
    for name, value in VLLM_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if device == "hpu" or not make_fork_safe():  # on a card, forked workers can hang at exit
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")
    for name in (*Settings.variables(), *IGNORED):  # or vLLM would call them unknown
        if name.startswith("VLLM_"):
            vllm.envs.environment_variables.setdefault(name, partial(os.getenv, name))


def say_what_runs(device: str) -> None:
    software = f"Gaudi software {bridge_version()}" if bridge_installed() else "no Gaudi software"
    cards = ", ".join(card_types()) or "none"
    versions = (metadata.version("vllm-gaudi"), metadata.version("vllm"))
    logger.info(
        "This is vllm_gaudi %s on vLLM %s, with %s. Cards that the driver lists: %s.", *versions, software, cards
    )
    if device == "hpu" and (too_old := old_software_warning()):
        logger.warning(too_old)
    if device == "cpu" and current_settings().device == "cpu":
        logger.info("vllm_gaudi serves on the CPU, as asked.")
    elif device == "cpu":
        logger.warning(
            "vllm_gaudi serves on the CPU, because Intel's bridge is not installed. --device cpu accepts that."
        )


def allow_for_late_compiles(config: "VllmConfig") -> None:
    """On several cards, a compile while serving can pass vLLM's limit of five minutes a step, which ends the engine."""
    settings = current_settings()
    if settings.skip_warmup or settings.quick_warmup or allows(config.model_config, "image"):
        os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", "1800")


def keep_ranks_on_loopback(parallel: "ParallelConfig") -> None:
    """Does so where the ranks are all on this machine.

    Gloo would listen on the address of the host's name, and asks for no key.
    """
    are_replicas_here = parallel.data_parallel_size_local == parallel.data_parallel_size
    if parallel.nnodes_within_dp == 1 and are_replicas_here and parallel.distributed_executor_backend in ("uni", "mp"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")


def assign_card(config: "VllmConfig", local_rank: int) -> None:
    """Tells the bridge which card this worker takes.

    A lone worker is left to take any free one of the visible cards.
    """
    parallel = config.parallel_config
    modules = parallel.assigned_physical_gpu_ids or current_settings().modules
    if not parallel.assigned_physical_gpu_ids and parallel.data_parallel_backend != "ray":
        replica = parallel.data_parallel_rank_local
        local_rank += (parallel.data_parallel_index if replica is None else replica) * parallel.world_size
    if modules and local_rank >= len(modules):
        raise StartupError(f"Worker {local_rank} has no card: HABANA_VISIBLE_MODULES or --device-ids lists {modules}.")
    if parallel.world_size_across_dp > 1 or local_rank:
        os.environ["HLS_MODULE_ID"] = str(modules[local_rank] if modules else local_rank)
    elif len(modules) == 1 or parallel.assigned_physical_gpu_ids:
        os.environ.setdefault("HLS_MODULE_ID", str(modules[0]))
