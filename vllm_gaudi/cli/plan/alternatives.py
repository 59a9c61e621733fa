"""Finds, for each kind of change, the smallest with which a model that does not fit would start."""

import bisect
import copy
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.cli.plan.card import CardModel
from vllm_gaudi.cli.plan.report import Alternative
from vllm_gaudi.cli.plan.start import Start, plan_start
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.compat.settled import dtype_of
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES
from vllm_gaudi.plugin.platform.review.words import as_flag

_CARDS_IN_A_MACHINE = 8
_MOST_STAGES = 8
_SHORTEST = 1024  # context that is suggested
_CARD_COUNTS = (
    *range(2, _CARDS_IN_A_MACHINE),
    *(machines * _CARDS_IN_A_MACHINE for machines in range(1, _MOST_STAGES + 1)),
)
Changes = dict[str, Any]  # to the engine's arguments
Ways = Iterable[Changes]  # to spend the same cards or precision. Only the first that is served is judged.


def alternatives(engine_args: EngineArgs, start: Start, card: CardModel) -> list[Alternative]:
    allowed_bytes = card.total_bytes * vllm_version.memory_utilization(start.config.cache_config)
    searches = [_as_intels(start), _more_cards(start, allowed_bytes), _fp8(start, allowed_bytes)]
    found = [_first_that_fits(engine_args, search, card) for search in searches]
    if start.accounts.weights_bytes < allowed_bytes:
        config = start.config
        lengths = _powers_below(config.model_config.max_model_len, _SHORTEST)
        counts = _powers_below(config.scheduler_config.max_num_seqs, 1)
        found += [
            _largest_that_fits(engine_args, "max_model_len", lengths, card),
            _largest_that_fits(engine_args, "max_num_seqs", counts, card),
        ]
    return list(filter(None, found))


def more_cache(engine_args: EngineArgs, start: Start, card: CardModel) -> list[Alternative]:
    """Tensor parallel holds a latent cache once on each card. Replicas that share their experts do not."""
    model = start.config.model_config
    parallel = start.config.parallel_config
    width = parallel.tensor_parallel_size
    if not (model.is_moe and model.use_mla and width == parallel.world_size_across_dp > 1):
        return []
    layout = {"tensor_parallel_size": 1, "data_parallel_size": width, "enable_expert_parallel": True}
    found = _first_that_fits(engine_args, [[layout]], card)
    return [found] if found and found.kv_cache_tokens > start.kv_cache_tokens else []


def _as_intels(start: Start) -> Iterator[Ways]:
    if values := list(filter(None, (worker.utilization_as_intels() for worker in start.workers))):
        yield [{"gpu_memory_utilization": max(values)}]


def _powers_below(size: int, least: int) -> list[int]:
    return [1 << bits for bits in range((size - 1).bit_length()) if 1 << bits >= least]


def _largest_that_fits(engine_args: EngineArgs, name: str, sizes: list[int], card: CardModel) -> Alternative | None:
    """Each try is a plan, so it bisects."""

    @functools.cache
    def attempt(size: int) -> Alternative | None:
        return _first_that_fits(engine_args, [[{name: size}]], card)

    if not (sizes and attempt(sizes[0])):
        return None
    first_misfit = bisect.bisect(sizes, False, lo=1, key=lambda size: attempt(size) is None)
    return attempt(sizes[first_misfit - 1])


def _more_cards(start: Start, allowed_bytes: float) -> Iterator[Ways]:
    present = start.config.parallel_config.world_size
    for cards in _CARD_COUNTS:
        if cards > present and start.accounts.weights_bytes * present / cards < allowed_bytes:
            yield _layouts(start.config, cards)


def _layouts(config: VllmConfig, cards: int) -> Iterator[Changes]:
    """The widest tensor parallel comes first, and a pipeline takes the rest."""
    parallel = config.parallel_config
    heads = config.model_config.model_arch_config.total_num_attention_heads
    for width in range(_CARDS_IN_A_MACHINE, 0, -1):
        if cards % width or heads % width or cards // width > _MOST_STAGES:
            continue
        sizes = {"tensor_parallel_size": width, "pipeline_parallel_size": cards // width}
        layout = {name: size for name, size in sizes.items() if size > 1 or getattr(parallel, name) > 1}
        yield layout
        if config.model_config.is_moe and width > 1 and not parallel.enable_expert_parallel:
            yield {**layout, "enable_expert_parallel": True}


def _fp8(start: Start, allowed_bytes: float) -> Iterator[Ways]:
    model = start.config.model_config
    cache = {} if start.config.cache_config.cache_dtype in FP8_CACHES else {"kv_cache_dtype": "fp8"}
    if cache and start.accounts.weights_bytes < allowed_bytes:
        yield [cache]
    if not model.quantization and start.accounts.weights_bytes / dtype_of(model).itemsize < allowed_bytes:
        yield [{"quantization": "fp8"}]
        if cache:
            yield [{"quantization": "fp8", **cache}]


def _first_that_fits(engine_args: EngineArgs, search: Iterable[Ways], card: CardModel) -> Alternative | None:
    for ways in search:
        for changes, start in _served(engine_args, ways, card):
            if start.lack:
                break
            flags = " ".join(as_flag(name, value) for name, value in changes.items())
            replicas = changes.get("data_parallel_size", engine_args.data_parallel_size)
            cards = replicas * start.config.parallel_config.world_size
            return Alternative(flags, cards, replicas * start.kv_cache_tokens)
    return None


def _served(engine_args: EngineArgs, ways: Ways, card: CardModel) -> Iterator[tuple[Changes, Start]]:
    for changes in ways:
        changed = copy.copy(engine_args)
        vars(changed).update(changes)
        try:
            start = plan_start(changed, card)
        except Exception:  # a model's own code refuses some layouts with a bare assert
            continue
        yield changes, start
