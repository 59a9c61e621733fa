"""For a model that does not fit: the fewest cards, and the least FP8, with which a planned start succeeds."""

import copy
from collections.abc import Iterable, Iterator
from typing import Any

from vllm_gaudi.cli.plan.card import CardModel
from vllm_gaudi.cli.plan.report import Alternative
from vllm_gaudi.cli.plan.start import Start, plan_start
from vllm_gaudi.plugin.compat import installed
from vllm_gaudi.plugin.platform.quantized import FP8_CACHES

_CARDS_IN_A_MACHINE = 8
_MOST_STAGES = 8
Changes = dict[str, Any]  # to the engine's arguments


def alternatives(engine_args: Any, start: Start, card: CardModel) -> list[Alternative]:
    allowed_bytes = card.total_bytes * installed.memory_utilization(start.config.cache_config)
    searches = (_more_cards(start, allowed_bytes), _fp8(start, allowed_bytes))
    return list(filter(None, (_first_that_fits(engine_args, search, card) for search in searches)))


def _more_cards(start: Start, allowed_bytes: float) -> Iterator[Changes]:
    """Tensor parallel within a machine, and then pipelines of such groups."""
    parallel = start.config.parallel_config
    heads = start.config.model_config.model_arch_config.total_num_attention_heads
    widest = parallel.tensor_parallel_size

    def could_hold_weights(width: int, stages: int) -> bool:
        return start.weights_bytes * parallel.world_size / (width * stages) < allowed_bytes

    for width in range(widest + 1, _CARDS_IN_A_MACHINE + 1):
        if heads % width == 0:
            widest = width
            if could_hold_weights(width, parallel.pipeline_parallel_size):
                yield {"tensor_parallel_size": width}
    for stages in range(parallel.pipeline_parallel_size + 1, _MOST_STAGES + 1):
        if could_hold_weights(widest, stages):
            yield {"tensor_parallel_size": widest, "pipeline_parallel_size": stages}


def _fp8(start: Start, allowed_bytes: float) -> Iterator[Changes]:
    model = start.config.model_config
    weights = {} if model.quantization else {"quantization": "fp8"}
    if start.weights_bytes / (model.dtype.itemsize if weights else 1) >= allowed_bytes:
        return
    if weights:
        yield weights
    if start.config.cache_config.cache_dtype not in FP8_CACHES:
        yield {**weights, "kv_cache_dtype": "fp8"}


def _first_that_fits(engine_args: Any, search: Iterable[Changes], card: CardModel) -> Alternative | None:
    for changes in search:
        changed = copy.copy(engine_args)
        vars(changed).update(changes)
        try:
            start = plan_start(changed, card)
        except Exception:  # a model's own code refuses some layouts with a bare assert
            continue
        if start.lack is None:
            flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in changes.items())
            return Alternative(flags, start.config.parallel_config.world_size, start.kv_cache_tokens)
    return None
