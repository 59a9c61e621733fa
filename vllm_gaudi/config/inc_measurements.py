"""Takes an FP8 cache's scales from the measurements that Intel Neural Compressor has saved.

Each rank saved a file as JSON and as a pickle, which is never opened. A layer's scale suits its largest entry on any
rank, so the files serve any number of cards, of either generation.
"""

import glob
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, ValidationError

from vllm_gaudi.ops.fp8 import FP8_MAX

_HEADROOM = 4  # above the largest entry that was seen, as that library leaves
_RANK = re.compile(r"(?:_(\d+)_(\d+))?\.json")
_LAYER = re.compile(r"\blayers\.(\d+)\.")
_KEYS = ("k_cache", "latent_cache_k")
_VALUES = ("v_cache", "latent_cache_k")


class Measured(NamedTuple):
    scales: dict[int, tuple[float, float]]  # of keys and of values, by the layer's number
    account: str  # where they are from, or why there are none


class _File(BaseModel):
    nodes: dict[str, dict[str, object]] = Field(alias="Nodes")


class _CacheNode(BaseModel, allow_inf_nan=False):
    inputs: tuple[tuple[tuple[float]]]


def read_measurements(dump_stats_path: str, layers: int) -> Measured:
    prefix = f"{dump_stats_path}_hooks_maxabs"
    paths = _files_of_all_ranks(prefix)
    if not paths:
        return Measured({}, f"there is no whole set of files {prefix}_RANK_RANKS.json")
    largest: dict[tuple[int, str], float] = defaultdict(float)
    last_layer = -1
    for path in paths:
        try:
            for name, node in _File.model_validate(json.loads(path.read_bytes())).nodes.items():
                if not (in_layer := _LAYER.search(name)):
                    continue
                last_layer = max(last_layer, int(in_layer[1]))
                if (kind := name.rpartition(".")[2]) in (*_KEYS, *_VALUES):
                    place = (int(in_layer[1]), kind)
                    largest[place] = max(largest[place], _CacheNode.model_validate(node).inputs[0][0][0])
        except (OSError, ValueError, RecursionError) as error:
            cause = "it holds something else" if isinstance(error, ValidationError) else error
            return Measured({}, f"{path} cannot be read as measurements ({cause})")
    if last_layer + 1 not in (layers, layers + 1):  # a layer for MTP may follow
        return Measured({}, f"{paths[0]} is of a model with {last_layer + 1} layers, and this one has {layers}")
    scales = {}
    for layer in range(layers):
        keys, values = (max(largest[layer, kind] for kind in kinds) for kinds in (_KEYS, _VALUES))
        if keys and values:
            scales[layer] = (_scale(keys), _scale(values))
    return Measured(scales, f"{prefix}*.json" if scales else f"{paths[0]} has no measurements of the cache")


def _files_of_all_ranks(prefix: str) -> list[Path]:
    by_count: dict[int, dict[int, Path]] = defaultdict(dict)
    for name in glob.glob(f"{glob.escape(prefix)}*.json"):
        if suffix := _RANK.fullmatch(name.removeprefix(prefix)):
            by_count[int(suffix[2] or 1)][int(suffix[1] or 0)] = Path(name)
    whole = [count for count, files in by_count.items() if len(files) == count == max(files) + 1]
    return [path for _, path in sorted(by_count[min(whole)].items())] if whole else []


def _scale(largest: float) -> float:
    """A power of two, so that multiplying by it rounds nothing."""
    return 2.0 ** math.ceil(math.log2(largest * _HEADROOM / FP8_MAX))
