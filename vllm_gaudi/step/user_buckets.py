"""Maps the bucket variables and bucket files of Intel's plugin onto the axes of `Buckets`."""

from collections.abc import Iterator
from itertools import pairwise

from vllm_gaudi.config.bucket_file import read_bucket_file
from vllm_gaudi.config.settings import BOUNDS, Settings
from vllm_gaudi.step.buckets import Ladders, Limits, cdiv


def user_ladders(settings: Settings, limits: Limits) -> Ladders:
    """Gives the sizes that the operator asked for. An axis left empty keeps its default."""
    if settings.bucket_file:
        return _from_triples(read_bucket_file(settings.bucket_file), limits.block_size)
    strategy = settings.bucket_strategy
    if strategy == "exp":
        return Ladders()

    ranges = {name.replace("PROMPT_SEQ", "PROMPT_QUERY"): value for name, value in settings.ranges.items()}
    block = limits.block_size
    padded = strategy == "pad"

    def axis(name: str, low: int, step: int, top: int, pad_max: int | None = None) -> set[int]:
        given = {bound: ranges[key] for bound in BOUNDS if (key := f"VLLM_{name}_BUCKET_{bound}") in ranges}
        if not given and strategy is None:
            return set()
        high = min(given.get("MAX", top), top)
        low = min(given.get("MIN", low), high)
        step = given.get("STEP", step)
        sizes = list(_linear(low, step, high))
        if not padded:
            return set(sizes)
        most = given.get("PAD_MAX", pad_max or cdiv(high, 4)) or high
        return {*_thinned(sizes, step, most, given.get("PAD_PERCENT", 25)), high}

    batches = axis("PROMPT_BS", 1, 1, limits.max_rows) if "VLLM_PROMPT_BS_BUCKET_MAX" in ranges else {1}
    queries = axis("PROMPT_QUERY", block, block, limits.max_tokens)
    cached = axis("PROMPT_CTX", 0, 2 if padded else 1, limits.blocks_per_request, cdiv(limits.max_tokens, block))
    return Ladders(
        tokens={batch * query for batch in batches for query in queries},
        context={blocks + 1 for blocks in cached},  # our context counts the chunk's own block too
        rows=axis("DECODE_BS", 1, 2 if padded else 32, limits.max_rows),
        blocks=axis("DECODE_BLOCK", block if padded else 1, block, limits.longest_block_list),
    )


def _from_triples(triples: set[tuple[int, int, int]], block_size: int) -> Ladders:
    prompts = [triple for triple in triples if triple[1] > 1]
    decodes = [triple for triple in triples if triple[1] == 1]
    return Ladders(
        tokens={batch * query for batch, query, _ in prompts},
        context={cached + cdiv(query, block_size) for _, query, cached in prompts},
        rows={batch for batch, _, _ in decodes},
        blocks={blocks for _, _, blocks in decodes},
    )


def _linear(low: int, step: int, high: int) -> Iterator[int]:
    """Doubles from `low` until `step`, then its multiples."""
    size = low
    while size <= high:
        yield size
        size = min(max(2 * size, 1), step) if size < step else (size // step + 1) * step


def _thinned(sizes: list[int], step: int, most: int, percent: int) -> Iterator[int]:
    """Drops each size whose steps could take the next size without passing either limit on padding."""
    kept = 0
    for size, following in pairwise(sizes):
        padding = following - kept - 1
        if size <= step or not kept or size % most == 0 or padding > most or 100 * padding > percent * following:
            kept = size
            yield size
