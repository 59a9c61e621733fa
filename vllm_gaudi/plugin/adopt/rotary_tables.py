"""Turns the rotary layers of transformers' own code into look-ups in tables that the host has filled.

They would take the sine and cosine of each position's angles in every step, which a card gets wrong for large ones.
They would also be a launch of their own. So the stack is given a promise of the angles, and each layer's graph looks
them up, as in vLLM's own classes.
"""

import inspect
from collections.abc import Iterator
from types import MethodType
from typing import TypeGuard

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from vllm.config import ModelConfig

from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import StartupError
from vllm_gaudi.features.long_rope.tables import table_rows
from vllm_gaudi.plugin.compat.settled import dtype_of

LARGEST_ANGLE = 1 << 17  # up to here a card's sine and cosine are known to be right
_FORMS = (["x", "position_ids"], ["x", "position_ids", "layer_type"])
_BUILT_FROM = {"config", "device"}
_ANGLES = "position_embeddings"  # the name under which a layer takes them

Lookup = tuple[Tensor, Tensor, bool]  # positions, a table, and whether that holds both of LongRoPE's


class _Rotary(nn.Module):
    """This declares what a rotary layer of transformers' has, and what it is given here."""

    config: PreTrainedConfig
    rope_type: str | dict[str, str]
    has_both_tables: bool
    promises: bool


class _Promise:
    """It stands for the cosines and sines. A stack that unpacks it, and does not just hand it on, gets those."""

    def __init__(self, lookup: Lookup) -> None:
        self.lookup = lookup

    def __iter__(self) -> Iterator[Tensor]:
        return iter(_look_up(*self.lookup))

    def __getitem__(self, index: int) -> Tensor:
        return _look_up(*self.lookup)[index]


def tabulate_rotaries(
    model: nn.Module, text_config: PreTrainedConfig, model_config: ModelConfig, device: Device
) -> None:
    """Changes those of the text model. A tower's positions are small."""
    for owner in list(model.modules()):
        for layer in owner.children():
            if not _is_rotary_of(layer, text_config):
                continue
            _refuse_rescaling(layer, text_config, model_config.max_model_len)
            if _can_tabulate(layer) and _fill_tables(layer, model_config, device):
                _redirect(layer, _layers_that_take_angles(owner))
            elif device.compiles_per_shape and model_config.max_model_len > LARGEST_ANGLE:
                raise StartupError(
                    f"{type(layer).__name__} computes its angles on the card, which is known to get them right only "
                    f"up to {LARGEST_ANGLE} positions. Lower --max-model-len to that."
                )


def _is_rotary_of(layer: nn.Module, text_config: PreTrainedConfig) -> bool:
    has_frequencies = any(name.endswith("inv_freq") for name, _ in layer.named_buffers(recurse=False))
    return has_frequencies and type(getattr(layer, "config", text_config)) is type(text_config)


def _refuse_rescaling(layer: nn.Module, text_config: PreTrainedConfig, max_model_len: int) -> None:
    """Such a layer goes by the last position of the whole step, so one long request would change its neighbours."""
    if "dynamic" in str(getattr(layer, "rope_type", "")) and max_model_len > text_config.max_position_embeddings:
        raise StartupError(
            f"{type(layer).__name__} rescales its angles past {text_config.max_position_embeddings} positions, "
            "which vllm_gaudi cannot do for each request. Lower --max-model-len to that."
        )


def _can_tabulate(layer: nn.Module) -> TypeGuard[_Rotary]:
    """Says whether it can be built again from its config alone, and is called in a way that we know."""
    if not (hasattr(layer, "config") and hasattr(layer, "rope_type")):
        return False
    is_built_from_config = set(inspect.signature(type(layer)).parameters) <= _BUILT_FROM
    return is_built_from_config and list(inspect.signature(layer.forward).parameters) in _FORMS


def _fill_tables(layer: _Rotary, model_config: ModelConfig, device: Device) -> bool:
    """Says whether it could, which it cannot for complex numbers. LongRoPE gets its long table and its short one."""
    layer_types = list(layer.rope_type) if isinstance(layer.rope_type, dict) else [None]
    lengths = {(_table_name(layer_type), layer_type): model_config.max_model_len for layer_type in layer_types}
    parameters = layer.config.rope_parameters or {}
    if parameters.get("rope_type") == "longrope":
        lengths["short_cos_sin_cache", None] = parameters["original_max_position_embeddings"]
    for (name, layer_type), length in lengths.items():
        with torch.device("meta" if device.type == "meta" else "cpu"):
            twin = type(layer)(layer.config)  # the layer's own frequencies were computed on the card
            inputs = (torch.empty(0, dtype=dtype_of(model_config)), torch.arange(length)[None])
            tables = twin(*inputs) if layer_type is None else twin(*inputs, layer_type)
        if not isinstance(tables, Tensor):
            layer.register_buffer(name, torch.cat(tables, dim=-1)[0].to(device.type), persistent=False)
        elif device.compiles_per_shape:
            raise StartupError(
                f"{type(layer).__name__} computes with complex numbers, which a card lacks. "
                "Leave --model-impl transformers out, if vLLM has a class for this model."
            )
        else:
            return False
    return True


def _table_name(layer_type: str | None) -> str:
    return "cos_sin_cache" if layer_type is None else f"cos_sin_cache_of_{layer_type}"


def _layers_that_take_angles(owner: nn.Module) -> list[nn.Module]:
    layers = (layer for stack in owner.children() if isinstance(stack, nn.ModuleList) for layer in stack)
    return [layer for layer in layers if _ANGLES in inspect.signature(layer.forward).parameters]


def _redirect(rotary: _Rotary, layers: list[nn.Module]) -> None:
    rotary.has_both_tables = False
    rotary.promises = bool(layers)
    rotary.forward = MethodType(_give_angles, rotary)
    if layers:  # without buffers it is not taken for a table, so it gets no graph of its own
        vars(rotary).update(rotary._buffers)
        rotary._buffers.clear()
    for layer in layers:
        if "forward" not in vars(layer):  # a stack may have several rotary layers
            layer.register_forward_pre_hook(_hand_over_lookup, with_kwargs=True)
            layer.forward = MethodType(_run_with_angles, layer)


def _give_angles(
    rotary: _Rotary, x: Tensor, position_ids: Tensor, layer_type: str | None = None
) -> _Promise | tuple[Tensor, ...]:
    # A view, since the layers also get the positions themselves, and a replay needs distinct tensors.
    lookup = (position_ids[:], getattr(rotary, _table_name(layer_type)), rotary.has_both_tables)
    return _Promise(lookup) if rotary.promises else _look_up(*lookup)


def _hand_over_lookup(
    layer: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
) -> tuple[tuple[object, ...], dict[str, object]]:
    """This runs outside the layer's graph, which takes only tensors, tuples and plain values."""
    promise = kwargs.get(_ANGLES)
    if isinstance(promise, _Promise):
        return args, {**kwargs, _ANGLES: None, "lookup": promise.lookup}
    return tuple(tuple(each) if isinstance(each, _Promise) else each for each in args), kwargs


def _run_with_angles(layer: nn.Module, *args: object, lookup: Lookup | None = None, **kwargs: object) -> object:
    if lookup is not None:
        kwargs = {**kwargs, _ANGLES: _look_up(*lookup)}
    return type(layer).forward(layer, *args, **kwargs)


def _look_up(positions: Tensor, table: Tensor, has_both_tables: bool) -> tuple[Tensor, ...]:
    rows = table_rows(positions) if has_both_tables else positions
    return nn.functional.embedding(rows, table).chunk(2, dim=-1)
