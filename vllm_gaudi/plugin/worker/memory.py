"""Says how much memory the KV cache gets, and how much the snapshots of state layers."""

import contextlib
from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import NamedTuple

from vllm.config import CacheConfig, VllmConfig

from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.state.layer import LayerState
from vllm_gaudi.config.settings import Settings, current_settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.errors import NoRoomError, StartupError, is_out_of_memory
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.features.feature import STEP_FLAGS
from vllm_gaudi.plugin.platform.local_workers import local_workers
from vllm_gaudi.runner.progress_log import ProgressLog
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import run_launch, run_shape
from vllm_gaudi.runner.warmup import largest_shapes, upload_index_ranges
from vllm_gaudi.step.buckets import Limits, cdiv

GIB = 1 << 30
GATHER_SHARE = 32  # one decode launch may gather a copy of this fraction of the device's memory
_DECODE_SHARE = 16  # and hold this fraction of what is free, if the weights take over half
CPU_CACHE_BYTES = 4 * GIB  # unless one request of full length needs more
WEIGHT_FLAGS = "Raise --tensor-parallel-size, or use --quantization fp8, a smaller model or a smaller --dtype"
CACHE_FLAGS = "Lower --gpu-memory-utilization, or --kv-cache-memory-bytes or --num-gpu-blocks-override if set"
_MOST_UTILIZATION = 0.98
_INTELS_RESERVE = 0.1  # its default for VLLM_GRAPH_RESERVED_MEM
_STATE_COPIES = 6  # in float32


def gather_blocks(device: Device, layers: list[LayerAttention], block_size: int, decode_query_len: int) -> int:
    """Gives the most that one decode launch may list. Where the weights leave little, the cache is small too."""
    sizes = (block_size, decode_query_len)
    gathered = max((layer.spec.gathered_block_bytes(*sizes) for layer in layers), default=1)
    working = max((layer.spec.working_block_bytes(*sizes) for layer in layers), default=0)
    free, total = device.memory()
    most = total // GATHER_SHARE // gathered
    if not isinstance(device, Card) or free > total // 2:
        return most
    affordable = max(1, free // _DECODE_SHARE // (gathered + working))
    return min(most, 1 << (affordable.bit_length() - 1))  # a power of two, so that each start has the same shapes


class Division(NamedTuple):
    cache_bytes: int
    snapshots: int  # beside the one that a runner has from the start


def divide(runner: Runner, config: VllmConfig, settings: Settings) -> Division:
    """Snapshots take their share only from what the cache can spare, and never outnumber its blocks."""
    state = runner.cache.state
    if state is None or not state.snapshot_count:
        return Division(_bytes_to_divide(runner, config, settings, 0), 0)
    whole = _bytes_to_divide(runner, config, settings, settings.snapshot_share)
    limits = runner.buckets.limits
    (group,) = runner.cache.groups
    page_bytes = group.page_bytes(limits.block_size)
    needed = (config.cache_config.num_gpu_blocks_override or _pages_of_one_request(limits, [group])) * page_bytes
    share = int(whole * settings.snapshot_share)
    room = min(share, max(0, whole - needed))
    if room < share // 2:
        logger.warning("The longest request leaves little room for snapshots. For more hits, lower --max-model-len.")
    snapshots = min(room // state.snapshot_bytes, whole // (state.snapshot_bytes + page_bytes))
    taken = snapshots * state.snapshot_bytes
    logger.info("The prefix cache keeps %d snapshots of the state layers, in %.2f GiB.", 1 + snapshots, taken / GIB)
    return Division(whole - taken, snapshots)


def _bytes_to_divide(runner: Runner, config: VllmConfig, settings: Settings, snapshot_share: float) -> int:
    if config.cache_config.kv_cache_memory_bytes:
        return config.cache_config.kv_cache_memory_bytes
    if isinstance(runner.device, Card):
        return _on_card(runner.device, runner, config, settings.reserved_memory)
    modest = _modest_bytes(runner.buckets.limits, runner.cache.groups) / (1 - snapshot_share)
    return min(free_host_share(runner.device, config) // 2, int(modest))


def require_room_for_state(
    device: Device, config: VllmConfig, layers: list[LayerState], attention: list[LayerAttention]
) -> None:
    """Each row needs its state, a decode step's working copies of one layer's, and at least a block of the cache."""
    if isinstance(device, Card):
        free, total = device.memory()
        room = total * vllm_version.memory_utilization(config.cache_config) - (total - free)
    else:
        room = free_host_share(device, config) / 2
    state = sum(layer.spec.row_bytes for layer in layers)
    working = _STATE_COPIES * 4 * max(sum(map(prod, layer.spec.state_shapes)) for layer in layers)
    block = sum(layer.spec.block_bytes(config.cache_config.block_size) for layer in attention)
    rows = max(0, int(room // (state + working + block)) - 1)  # one is spare
    if rows < config.scheduler_config.max_num_seqs:
        raise NoRoomError(
            f"Each sequence has {state / 2**20:.1f} MiB of state, so {rows} fit in the {room / GIB:.2f} GiB that are "
            f"left, and not {config.scheduler_config.max_num_seqs}. Set --max-num-seqs to {rows} at most, and lower to "
            "leave more for the KV cache, or raise --tensor-parallel-size."
            f"{advice_on_intels(utilization_as_intels(device, config))}"
        )


def utilization_as_intels(device: Device, config: VllmConfig) -> float | None:
    """Intel's plugin gives the cache that share of what the weights leave. This gives the value that does so here."""
    cache = config.cache_config
    typed = vllm_version.memory_utilization(cache)
    is_default = typed == vllm_version.memory_utilization(CacheConfig())
    if is_default or cache.kv_cache_memory_bytes or not isinstance(device, Card):
        return None
    free, total = device.memory()
    share = typed if current_settings().reserved_memory else typed * (1 - _INTELS_RESERVE)
    equal = min(_MOST_UTILIZATION, ceil(100 * (total - free + device.step_bytes + share * free) / total) / 100)
    return equal if equal > typed else None


def advice_on_intels(utilization: float | None) -> str:
    if utilization is None:
        return ""
    return (
        " --gpu-memory-utilization is a share of the whole card here, and in Intel's plugin of what the weights leave. "
        f"To come nearest to the cache that your value gives there, pass --gpu-memory-utilization {utilization}."
    )


def free_host_share(cpu: Device, config: VllmConfig) -> int:
    """Gives the free bytes that fall to each of this machine's workers."""
    return cpu.memory()[0] // local_workers(config)


def largest_step_bytes(card: Card, runner: Runner) -> int:
    """Gives the peak of the largest step, or of a part's largest launch if that takes more."""

    def run_largest() -> None:
        launches = [(part, launch) for part in runner.parts for launch in part.warmup_launches()[-1:]]
        shapes = largest_shapes(runner)
        progress = ProgressLog("Measuring memory", len(launches) + len(shapes))
        for part, launch in launches:
            with out_of_memory(card, *part.when_out_of_memory):
                run_launch(runner, launch)
            progress.advance()
        for shape in shapes:
            run_shape(runner, shape)
            progress.advance()

    with out_of_memory(card, "running the largest step", STEP_FLAGS):
        upload_index_ranges(runner)
        card.step_bytes = card.peak_memory(run_largest)
    return card.step_bytes


def _on_card(card: Card, runner: Runner, config: VllmConfig, reserved: float) -> int:
    """Gives the allowed share, less the weights, the state, the largest step or image, and the reserve."""
    utilization = vllm_version.memory_utilization(config.cache_config)
    step = largest_step_bytes(card, runner)
    free, total = card.memory()
    size = int((total * utilization - (total - free) - step) * (1 - reserved))
    sizes = f"{(total - free) / GIB:.2f} GiB for weights and state, {step / GIB:.2f} GiB for the largest step"
    if size <= 0:
        raise NoRoomError(
            f"No device memory is left for the KV cache: of {total * utilization / GIB:.2f} GiB allowed, {sizes}. "
            f"{STEP_FLAGS}, or raise --gpu-memory-utilization or --tensor-parallel-size."
            f"{advice_on_intels(utilization_as_intels(card, config))}"
        )
    logger.info("Device memory: %s, %.2f GiB for the KV cache.", sizes, size / GIB)
    return size


def _modest_bytes(limits: Limits, groups: Sequence[CacheGroup]) -> int:
    """Gives the size of a cache on the host, which is shared with other programs."""
    one_request = _pages_of_one_request(limits, groups) * max(group.page_bytes(limits.block_size) for group in groups)
    return max(one_request, min(CPU_CACHE_BYTES, 2 * limits.max_rows * one_request))


def _pages_of_one_request(limits: Limits, groups: Sequence[CacheGroup]) -> int:
    return 1 + sum(cdiv(limits.blocks_per_request, group.blocks_per_page) + 1 for group in groups)


@contextlib.contextmanager
def out_of_memory(device: Device, doing: str, advice: str) -> Iterator[None]:
    try:
        yield
        device.synchronize()  # work is queued, so its error could otherwise come at a later op
    except StartupError:
        raise
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise NoRoomError(f"Out of device memory while {doing}. {advice}.") from error
        raise
