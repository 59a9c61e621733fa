"""Makes a worker's model one stage of a pipeline."""

from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_pp_group
from vllm.sequence import IntermediateTensors

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.model.regions import CompiledModel
from vllm_gaudi.model.stage import CompiledStage
from vllm_gaudi.runner.link import Link
from vllm_gaudi.step.types import Hidden


def open_link() -> Link | None:
    group = get_pp_group()
    return Link(group.device_group, group.ranks, group.rank_in_group) if group.world_size > 1 else None


def as_stage(compiled: CompiledModel, link: Link, dtype: torch.dtype, device: Device) -> CompiledStage:
    refuse_any({"pipeline parallel with per-layer inputs": compiled.layer_inputs})
    model: Any = compiled.module
    return CompiledStage(
        model,
        compiled.first_layers if link.is_first else [],  # the others are handed a residual
        compiled.final_states,
        handed_over=model.make_empty_intermediate_tensors(1, dtype, torch.device(device.type)).tensors,
        bundle=IntermediateTensors,
        is_first=link.is_first,
        is_last=link.is_last,
    )


def all_states(hidden: Hidden) -> Tensor:
    """For `probe`, on a stage that hands them on."""
    return torch.cat([states.cpu().flatten(1) for states in (hidden.states, *hidden.inner_states)], dim=1)
