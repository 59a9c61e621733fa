"""Registers a torch "hpu" device on host memory, with the part of the bridge's Python surface that has a source.

STANDIN_MEMORY_GIB (2) is the card's memory, and STANDIN_CARDS (8) how many cards there are.
STANDIN_GENERATION (GAUDI3) may be GAUDI2, whose FP8 ends at 240.
"""

import contextlib
import os
import sys
import types

import torch

from ._build import load_device

load_device()

from . import _attention, _compile, _kernels, _metrics, _quantized  # noqa: E402, F401

_device = torch.ops.standin


def _module(name, **members):
    module = types.ModuleType(f"{__name__}.{name}")
    module.__dict__.update(members, __path__=[])
    sys.modules[module.__name__] = module
    parent, _, leaf = module.__name__.rpartition(".")
    setattr(sys.modules[parent], leaf, module)
    return module


def _nothing(*args, **kwargs):
    return None


def _device_count():
    return int(os.environ.get("STANDIN_CARDS", "8"))


def _memory_limit():
    return int(float(os.environ.get("STANDIN_MEMORY_GIB", "2")) * 2**30)


def _get_device_name(device=None):
    """On a card this call claims the device, so from here on its memory is limited."""
    _device.set_memory_limit(_memory_limit())
    return _quantized.generation()


class _Event:
    def record(self):
        self._point = _device.mark()

    def synchronize(self):
        _device.wait(*self._point)


_hpu = _module(
    "hpu",
    is_available=lambda: _device_count() > 0,
    device_count=_device_count,
    get_device_name=_get_device_name,
    mem_get_info=lambda device=None: (_memory_limit() - _device.memory()[0], _memory_limit()),
    memory_allocated=lambda device=None: _device.memory()[0],
    max_memory_allocated=lambda device=None: _device.memory()[1],
    reset_peak_memory_stats=lambda device=None: _device.reset_peak(),
    Event=_Event,
    synchronize=lambda: _device.wait(*_device.mark()),
    # What torch itself asks of a device module:
    Stream=type("Stream", (), {}),
    _lazy_init=_nothing,
    _is_in_bad_fork=lambda: False,
    is_initialized=lambda: True,
    is_bf16_supported=lambda: True,
    current_device=lambda: 0,
    set_device=_nothing,
    device=contextlib.nullcontext,
    manual_seed=_nothing,
    manual_seed_all=_nothing,
    get_rng_state=lambda device=None: torch.get_rng_state(),
    set_rng_state=lambda state, device=None: torch.set_rng_state(state),
)
torch._register_device_module("hpu", _hpu)
_module("hpu.metrics", metric_localcontext=_metrics.metric_localcontext)
_module("utils")
_module("utils.internal", is_lazy=lambda: os.environ.get("PT_HPU_LAZY_MODE") == "1")
_module("hpex")
_module(
    "hpex.kernels",
    FusedSDPA=_attention.FusedSDPA,
    RotaryPosEmbeddingMode=_kernels.RotaryPosEmbeddingMode,
    apply_rotary_pos_emb=_kernels.apply_rotary_pos_emb,
)
_module("hpex.normalization", FusedRMSNorm=_kernels.FusedRMSNorm)

# Collectives on hpu tensors reach their CPU kernels through the device's fallback, so gloo can serve as hccl.
torch.distributed.Backend.register_backend(
    "hccl",
    lambda store, rank, size, timeout: torch.distributed.ProcessGroupGloo(store, rank, size, timeout),
    devices=["hpu", "cpu"],
)
