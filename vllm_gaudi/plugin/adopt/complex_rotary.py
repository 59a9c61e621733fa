"""Gives towers that rotate by complex numbers the same rotation in real ones, since a card has no others.

Each table holds angles in place of its complex numbers, and so keeps its shape. Some of these layers rotate through a
function of their module, which is replaced there.
"""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.adopt.adopter import Adopter

_MODELS = "vllm.model_executor.models"


class _Turns(NamedTuple):
    """It has the two parts by the names that a complex tensor gives them."""

    real: Tensor
    imag: Tensor

    @classmethod
    def by(cls, angles: Tensor) -> "_Turns":
        return cls(angles.cos(), angles.sin())


def _turned(query: Tensor, key: Tensor, turns: _Turns) -> tuple[Tensor, Tensor]:
    """Takes [..., tokens, heads, head_size], whose neighbouring channels are pairs, and [tokens, head_size / 2]."""
    cosines, sines = (part.unsqueeze(-2) for part in turns)

    def turn(x: Tensor) -> Tensor:
        real, imaginary = x.float().unflatten(-1, (-1, 2)).unbind(-1)
        pairs = (real * cosines - imaginary * sines, real * sines + imaginary * cosines)
        return torch.stack(pairs, -1).flatten(-2).to(x.dtype)

    return turn(query), turn(key)


def turned_by_angles(query: Tensor, key: Tensor, freqs_cis: Tensor) -> tuple[Tensor, Tensor]:
    return _turned(query, key, _Turns.by(freqs_cis))


def _module_of(layer: object) -> Any:
    return sys.modules[type(layer).__module__]


def _adopt_lazy_table(tower: Any, device: Device) -> None:
    module = _module_of(tower)
    side = tower.max_patches_per_side
    head_size = tower.args.hidden_size // tower.args.num_attention_heads
    table = module.precompute_freqs_cis_2d(head_size, side, side, tower.args.rope_theta)
    tower._freqs_cis = table.angle().to(device.type)
    module.apply_rotary_emb_vit = turned_by_angles


def _adopt_grid(layer: Any, device: Device) -> None:
    """The table stays on the host, where a padded tower works out an image's inputs."""
    layer.device = "cpu"
    vars(layer)["precomputed_freqs_cis"] = layer.precomputed_freqs_cis.angle()
    _module_of(layer).apply_rope = lambda query, key, angles: turned_by_angles(query, key, angles.to(query.device))


def _adopt_repeated_grid(layer: Any, device: Device) -> None:
    layer.register_buffer("freqs_cis", layer._precompute_freqs_cis("cpu").angle().to(device.type), persistent=False)
    angles_of = layer.get_freqs_cis
    layer.get_freqs_cis = lambda *args, **kwargs: _Turns.by(angles_of(*args, **kwargs))
    vars(_module_of(layer)).update(apply_rope=_turned, HAS_TRITON=False, _apply_rope_input_validation=lambda *_: None)


COMPLEX_ROTARIES = (
    Adopter((f"{_MODELS}.pixtral.VisionTransformer",), _adopt_lazy_table),
    Adopter((f"{_MODELS}.moonvit.Rope2DPosEmb",), _adopt_grid),
    Adopter((f"{_MODELS}.kimi_k25_vit.Rope2DPosEmbRepeated",), _adopt_repeated_grid),
)
