"""Routes vLLM's state layers to ours. Their projections and norms stay as they are."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config

from vllm_gaudi.cache.state.layer import LayerState
from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.device.base import Device
from vllm_gaudi.errors import refuse_any
from vllm_gaudi.ops.recurrence import DeltaNet, Mamba2, Recurrence
from vllm_gaudi.plugin.adopt.adopter import Adopter
from vllm_gaudi.plugin.compat.settled import of_type

_STATE_LAYERS = "vllm.model_executor.layers.mamba"

if TYPE_CHECKING:  # these declare what we add to vLLM's layers, some of which take seconds to import
    from vllm.model_executor.layers.linear import ColumnParallelLinear
    from vllm.model_executor.layers.mamba.abstract import MambaBase
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2
    from vllm.model_executor.layers.mamba.short_conv import ShortConv

    class _Mamba2(MambaMixer2):
        recurrent: LayerState

    class _DeltaNet(QwenGatedDeltaNetAttention):
        recurrent: LayerState

    class _Convolution(ShortConv):
        recurrent: LayerState


def _take_over(
    layer: _Mamba2 | _DeltaNet | _Convolution,
    forward: Callable[..., Tensor | None],
    convolution: ColumnParallelLinear,
    recurrence: Recurrence | None = None,
    gates: int = 0,
    *by_head: Tensor,
) -> None:
    if recurrence:
        refuse_any({f"state layers with the activation {layer.activation}": layer.activation not in ("silu", "swish")})
    weight = of_type(convolution.weight, Tensor)
    taps = weight.data.flatten(1).T.float().contiguous()
    bias = torch.zeros_like(taps[0]) if convolution.bias is None else convolution.bias.data
    kernel, channels = taps.shape
    spec = StateSpec(channels, kernel, weight.dtype, _state_dtypes(layer), gates, recurrence)
    layer.recurrent = LayerState(spec, [taps, *(each.float() for each in (bias, *by_head))])
    layer.forward = MethodType(forward, layer)


def _state_dtypes(layer: MambaBase) -> tuple[torch.dtype, ...]:
    """Gives the dtypes of the convolution's last inputs, and of any recurrence.

    vLLM keeps both in the model's dtype unless it is told otherwise. A recurrence would then be rounded at each token.
    """
    of_inputs, *of_recurrence = layer.get_state_dtype()
    cache = get_current_vllm_config().cache_config
    if of_recurrence and cache.mamba_cache_dtype == cache.mamba_ssm_cache_dtype == "auto":
        return of_inputs, torch.float32
    return of_inputs, *of_recurrence


def _adopt_mamba2(layer: _Mamba2, device: Device) -> None:
    heads = layer.num_heads // layer.tp_size
    recurrence = Mamba2(heads, layer.n_groups // layer.tp_size, layer.ssm_state_size, layer.head_dim)
    _take_over(layer, _mamba2, layer.conv1d, recurrence, heads, layer.A.data, layer.dt_bias.data, layer.D.data)


def _mamba2(layer: _Mamba2, hidden_states: Tensor, mup_vector: Tensor | None = None) -> Tensor:
    projected, _ = layer.in_proj(hidden_states)
    if mup_vector is not None:
        projected = projected * mup_vector
    gate_size = layer.recurrent.spec.result_size
    mixed = layer.recurrent(projected[:, gate_size:])
    return layer.out_proj(layer.norm(mixed, projected[:, :gate_size]))[0]


def _adopt_delta_net(layer: _DeltaNet, device: Device) -> None:
    heads = layer.num_v_heads // layer.tp_size
    recurrence = DeltaNet(heads, layer.num_k_heads // layer.tp_size, layer.head_k_dim, layer.head_v_dim, device.l2_form)
    rate = -layer.A_log.data.float().exp()
    _take_over(layer, _delta_net, layer.conv1d, recurrence, 2 * heads, rate, layer.dt_bias.data)


def _delta_net(layer: _DeltaNet, hidden_states: Tensor) -> Tensor:
    projected, _ = layer.in_proj_qkvz(hidden_states)
    gates, _ = layer.in_proj_ba(hidden_states)
    if layer.gqa_interleaved_layout:
        query, key, value, output_gate, *parts = layer.fix_query_key_value_ordering(projected, gates)
        parts = [query.flatten(1), key.flatten(1), value.flatten(1), *parts]
    else:
        channels = layer.recurrent.spec.channels
        output_gate = projected[:, channels:].unflatten(1, (-1, layer.head_v_dim))
        parts = [projected[:, :channels], *layer.split_ba(gates)]
    mixed = layer.recurrent(torch.cat(parts, dim=1)).unflatten(1, (-1, layer.head_v_dim))
    return layer._output_projection(mixed, output_gate)


def _adopt_convolution(layer: _Convolution, device: Device) -> None:
    _take_over(layer, _convolution, layer.conv)


def _convolution(layer: _Convolution, hidden_states: Tensor, output: Tensor) -> None:
    input_gate, output_gate, x = layer.in_proj(hidden_states)[0].chunk(3, dim=-1)
    output.copy_(layer.out_proj(output_gate * layer.recurrent(input_gate * x))[0])


MAMBA2 = Adopter((f"{_STATE_LAYERS}.mamba_mixer2.MambaMixer2",), _adopt_mamba2)
DELTA_NET = Adopter((f"{_STATE_LAYERS}.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention",), _adopt_delta_net)
SHORT_CONVOLUTION = Adopter((f"{_STATE_LAYERS}.short_conv.ShortConv",), _adopt_convolution)
