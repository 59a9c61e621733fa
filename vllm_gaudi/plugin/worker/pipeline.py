"""Makes a worker's model one stage of a pipeline."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.model.regions import CompiledModel, decoder_layers
from vllm_gaudi.model.stage import CompiledStage
from vllm_gaudi.plugin.adopt.transformers_stage import cut_between_layers
from vllm_gaudi.runner.link import Link
from vllm_gaudi.step.types import Hidden


def open_link() -> Link | None:
    group = get_pp_group()
    return Link(group.device_group, group.ranks, group.rank_in_group) if group.world_size > 1 else None


def as_stage(compiled: CompiledModel, link: Link, dtype: torch.dtype, device: Device) -> CompiledStage:
    refuse_any({"pipeline parallel with per-layer inputs": compiled.layer_inputs})
    model: Any = compiled.module
    handed_over = model.make_empty_intermediate_tensors(1, dtype, torch.device(device.type)).tensors
    if type(model).__name__.startswith("Transformers"):
        cut_between_layers(model, decoder_layers(model, attention_layers), link.is_first, link.is_last)
    if not link.is_last:
        model.register_forward_hook(functools.partial(_fill_in_unused, tuple(handed_over)))
    return CompiledStage(
        model,
        compiled.first_layers if link.is_first else [],  # the others are handed a residual
        compiled.final_states,
        handed_over=handed_over,
        bundle=IntermediateTensors,
        is_first=link.is_first,
        is_last=link.is_last,
    )


def _fill_in_unused(names: tuple[str, ...], model: Any, args: Any, result: IntermediateTensors) -> None:
    """A model may declare a residual that it neither gives nor reads. The next stage waits for one all the same."""
    for name in names:
        result.tensors.setdefault(name, result[names[0]])


def all_states(hidden: Hidden) -> Tensor:
    """For `probe`, on a stage that hands them on."""
    return torch.cat([states.cpu().flatten(1) for states in (hidden.states, *hidden.inner_states)], dim=1)
