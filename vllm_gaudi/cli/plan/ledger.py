"""Runs ops on meta tensors, and counts the memory that they would take on a card."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_gaudi.step.opaque import run_opaque

OPAQUE = torch.ops.vllm_gaudi.opaque.default
_aten = torch.ops.aten


class _Layout(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


# Most of torch's rules for shapes are slow Python, and every layer asks them the same.
_known_layouts: dict[tuple[object, ...], _Layout] = {}
_known_writes: set[tuple[object, ...]] = set()


class Ledger(TorchDispatchMode):
    """There are no values. What the host reads is all zeros, and every test that it makes of a value passes."""

    def __init__(self) -> None:
        super().__init__()
        self.used = 0
        self.peak = 0
        self._live: dict[int, weakref.ref[object]] = {}

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if op in _READS and args[0].is_meta and (answer := _READS[op](*args, **kwargs)) is not None:
            return answer
        if op is OPAQUE:  # which torch would only ask for the shape of its result
            with self:
                return run_opaque(*args)
        if is_composite(op):  # its parts take memory too
            with self:
                return op.decompose(*args, **kwargs)
        result = op(*args, **kwargs) if op.is_view else _remembered(op, args, kwargs)
        for tensor in result if isinstance(result, (tuple, list)) else (result,):
            self.count(tensor)
        return result

    def count(self, tensor: object) -> None:
        """Counts a tensor's storage once, and until it is freed."""
        if not (isinstance(tensor, Tensor) and tensor.is_meta):
            return
        storage = tensor.untyped_storage()
        key = id(storage)
        if key in self._live:
            return
        size = storage.nbytes()

        def give_back(_: object) -> None:
            del self._live[key]
            self.used -= size

        self._live[key] = weakref.ref(storage, give_back)
        self.used += size
        self.peak = max(self.peak, self.used)

    def forget(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if self._live.pop(id(storage), None):
            self.used -= storage.nbytes()


@cache
def is_composite(op: OpOverload) -> bool:
    """Says whether it is made of other ops."""
    return op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)


def _remembered(op: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    key = (op, _describe(args), *kwargs, _describe(tuple(kwargs.values())))
    if layout := _known_layouts.get(key):
        return torch.empty_strided(layout.size, layout.stride, dtype=layout.dtype, device="meta")
    if key in _known_writes:
        return args[0]
    result = op(*args, **kwargs)
    if op.namespace == "aten" and isinstance(result, Tensor) and result.is_meta:
        if not op._schema.is_mutable and op is not _aten._unsafe_view.default:
            _known_layouts[key] = _Layout(result.shape, result.stride(), result.dtype)
        elif result is args[0] and torch.Tag.inplace_view not in op.tags:
            _known_writes.add(key)
    return result


def _describe(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, (tuple, list)):
        return tuple(map(_describe, value))
    return type(value), value


def _copy_to_host(
    tensor: Tensor, *, device: torch.device | None = None, dtype: torch.dtype | None = None, **others: object
) -> Tensor | None:
    if device is None or device.type != "cpu":
        return None
    return torch.zeros((), dtype=dtype or tensor.dtype, device="cpu").expand(tensor.shape)


_READS: dict[object, Callable[..., object]] = {
    _aten._local_scalar_dense.default: lambda tensor: tensor.dtype == torch.bool or 0,
    _aten.equal.default: lambda *tensors: True,
    _aten._to_copy.default: _copy_to_host,
    _aten.nonzero.default: lambda tensor: tensor.new_empty((0, tensor.dim()), dtype=torch.int64),
}
