"""Follows the values that come from a tower's inputs alone. Its shapes may depend on them, as on a mask of padding."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from vllm_gaudi.cli.plan.ledger import is_composite

_aten = torch.ops.aten
_READS = (_aten._local_scalar_dense.default, _aten.equal.default)
_MOST_ELEMENTS = 2**25  # of a tensor that is followed
_HOST = torch.device("cpu")


class KnownValues(TorchDispatchMode):
    """It must be used within a `Ledger`. A meta tensor has a twin on the host, unless a weight has gone into it."""

    def __init__(self) -> None:
        super().__init__()
        self._twins: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = (
            weakref.WeakKeyDictionary()
        )  # by storage, which views share

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op is _aten.index.Tensor:
            args = (args[0], [axis for index in args[1] for axis in self._as_positions(index)])
        is_known = all(map(self._is_known, tree_leaves((args, kwargs))))
        if is_known and (op in _READS or (op is _aten._to_copy.default and kwargs.get("device") == _HOST)):
            return self._on_host(op, args, kwargs)
        if is_known and op is _aten.nonzero.default and args[0].is_meta:
            return self._upload(self._on_host(op, args, kwargs))

        result = op(*args, **kwargs)
        made = [each for each in tree_leaves(result) if _is_meta(each)]
        if op.is_view or not made:
            return result
        if is_known and all(each.numel() <= _MOST_ELEMENTS for each in made):
            for tensor, values in zip(made, tree_leaves(self._on_host(op, args, kwargs)), strict=True):
                self._remember(tensor, values)
        else:
            for tensor in made:  # it may have been written in place
                self._twins.pop(tensor.untyped_storage(), None)
        return result

    def _is_known(self, value: object) -> bool:
        return not (isinstance(value, Tensor) and value.is_meta) or value.untyped_storage() in self._twins

    def _on_host(self, op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Any:
        return op(*tree_map(self._twin, args), **tree_map(self._twin, kwargs))

    def _twin(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return _HOST
        if not _is_meta(value):
            return value
        storage = self._twins[value.untyped_storage()]
        return torch.empty(0, dtype=value.dtype, device=_HOST).set_(
            storage, value.storage_offset(), value.shape, value.stride()
        )

    def _remember(self, tensor: Tensor, values: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in self._twins:
            self._twins[storage] = torch.UntypedStorage(storage.nbytes(), device=_HOST)
            self._twin(tensor).copy_(values)

    def _upload(self, values: Tensor) -> Tensor:
        tensor = values.to("meta")
        self._remember(tensor, values)
        return tensor

    def _as_positions(self, index: Tensor | None) -> list[Tensor | None]:
        """A known mask becomes an index for each of its axes."""
        if index is None or index.dtype != torch.bool or not self._is_known(index):
            return [index]
        axes = self._twin(index).nonzero(as_tuple=True)
        return [self._upload(axis) if index.is_meta else axis for axis in axes]


def _is_meta(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta
