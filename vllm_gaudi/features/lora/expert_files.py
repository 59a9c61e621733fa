"""Reads an adapter's matrices for one layer's experts, in either form that peft saves, and cuts out this rank's share.

Beside transformers 4, each projection of each expert is a module. Beside transformers 5, all experts are two
parameters, and peft wraps the layer once for each of them.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from vllm_gaudi.features.lora.experts import ExpertsShape
from vllm_gaudi.features.lora.linear import Pair
from vllm_gaudi.features.lora.peft_files import AdapterError, Saved
from vllm_gaudi.ops.moe import CLAMPED
from vllm_gaudi.step.buckets import cdiv

EXPERTS_MODULE = re.compile(r"(?P<layer>.+\.experts)(\.base_layer|\.(?P<expert>\d+)\.(?P<projection>\w+))?")
_ROLES = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}


class _Whole(NamedTuple):
    """Holds the pairs of all experts, each half as [rank, experts, size]."""

    inward: Pair | None
    outward: Pair | None


def fit_experts(saved: Saved, modules: Sequence[str], shape: ExpertsShape, most_rank: int) -> list[Pair | None]:
    """`modules` are those of one layer. Gives the pair that leads in and the one that leads out, in float32."""
    is_by_expert = any(_parse(module)["expert"] for module in modules)
    inward, outward = (_of_modules if is_by_expert else _of_parameters)(saved, modules, shape)
    rank = max(cdiv(len(inward.a), shape.inward_count) if inward else 0, len(outward.a) if outward else 0)
    if rank > most_rank:
        raise AdapterError(f"{_parse(modules[0])['layer']} has rank {rank}, and experts have room for {most_rank}")
    experts = shape.experts.entries(1)
    inner = shape.inner.entries(1)
    if inward:
        b = inward.b[:, experts]
        if shape.activation == CLAMPED:  # whose gates and ups take turns
            b = b.unflatten(2, (-1, 2))[:, :, inner]
        else:
            b = b.unflatten(2, (shape.inward_count, -1))[..., inner]
        inward = Pair(inward.a[:, experts], b.flatten(2))
    return [inward, outward and Pair(outward.a[:, experts, inner], outward.b[:, experts])]


def _parse(module: str) -> re.Match[str]:
    parsed = EXPERTS_MODULE.fullmatch(module)
    assert parsed is not None
    return parsed


def _of_parameters(saved: Saved, modules: Sequence[str], shape: ExpertsShape) -> _Whole:
    layer = _parse(modules[0])["layer"]
    names = {"in": "gate_up_proj" if shape.inward_count == 2 else "up_proj", "out": "down_proj"}
    sizes = {"in": (shape.hidden, shape.inward_count * shape.inner.whole), "out": (shape.inner.whole, shape.hidden)}
    if len(modules) == 2:
        by_way = {"in": f"{layer}.base_layer", "out": layer}
    else:
        leads_out = any(name.endswith(names["out"]) for name in saved.config.get("target_parameters") or ())
        by_way = {"out" if leads_out else "in": modules[0]}

    # Older releases of peft put A on the outputs' side of most experts. Only a matrix that is not square shows which.
    found = {
        way: (saved.matrices[module][0].shape[1], len(saved.matrices[module][1])) for way, module in by_way.items()
    }
    is_plain = all(found[way] == sizes[way] for way in found)
    is_turned = all(found[way][::-1] == sizes[way] for way in found) and shape.activation != CLAMPED
    if is_plain and is_turned:
        raise AdapterError(f"it changes only square matrices of {layer}, which peft has saved in two ways")

    pairs = {}
    experts = shape.experts.whole
    for way, module in by_way.items():
        a, b = (half.float() for half in saved.matrices[module])
        if not (is_plain or is_turned) or len(a) % experts or b.shape[1:] != a.shape[:1]:
            raise AdapterError(f"it is for another model: {module} does not fit {experts} experts of {sizes[way]}")
        scale = saved.scale(f"{layer}.{names[way]}", len(a) // experts)
        a = a.unflatten(0, (experts, -1)).transpose(0, 1)
        b = b.unflatten(1, (-1, experts)).permute(1, 2, 0)
        pairs[way] = Pair(b, a * scale) if is_turned else Pair(a, b * scale)
    return _Whole(pairs.get("in"), pairs.get("out"))


def _of_modules(saved: Saved, modules: Sequence[str], shape: ExpertsShape) -> _Whole:
    inner = shape.inner.whole
    roles = ("gate", "up")[-shape.inward_count :]
    sizes = {**dict.fromkeys(roles, (shape.hidden, inner)), "down": (inner, shape.hidden)}
    rank = max(len(saved.matrices[module][0]) for module in modules)
    experts = shape.experts.whole
    pairs = {role: Pair(*(torch.zeros(rank, experts, size) for size in sizes[role])) for role in sizes}
    for module in modules:
        a, b = saved.matrices[module]
        parsed = _parse(module)
        role = _ROLES.get(parsed["projection"], "")
        fits = role in sizes and (a.shape[1:], b.shape) == (sizes[role][:1], (sizes[role][1], len(a)))
        if not fits or int(parsed["expert"]) >= experts or shape.activation == CLAMPED:
            raise AdapterError(f"it is for another model: {module} fits none of this one's experts")
        pairs[role].a[: len(a), int(parsed["expert"])] = a
        pairs[role].b[: len(a), int(parsed["expert"])] = b.T.float() * saved.scale(module)

    def in_its_place(place: int, b: Tensor) -> Tensor:
        return F.pad(b, (place * inner, (len(roles) - 1 - place) * inner))

    inward_a = torch.cat([pairs[role].a for role in roles])
    inward_b = torch.cat([in_its_place(place, pairs[role].b) for place, role in enumerate(roles)])
    return _Whole(Pair(inward_a, inward_b), pairs["down"])
