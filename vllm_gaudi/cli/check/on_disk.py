"""Keeps weights in their files, except while a module uses them.

transformers renames, stacks and splits a checkpoint's tensors as it loads. Here each such op is only noted, and is
done anew whenever the weight is needed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.modeling_utils import load_state_dict

_CPU = torch.device("cpu")


class OnDisk(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    read: Callable[[], Tensor]
    held: Tensor | None = None
    is_in_use = False  # from then on, an op on it is done at once

    def __new__(cls, like: Tensor, read: Callable[[], Tensor]) -> "OnDisk":
        """`like` has the shape, strides and dtype of what `read` returns."""
        tensor = Tensor._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=_CPU)
        tensor.read = read
        return tensor

    def value(self) -> Tensor:
        if not self.is_in_use:
            return self.read()
        if self.held is None:
            self.held = self.read()
        return self.held

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: OpOverload, types: Sequence[type], args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}

        def run() -> Any:
            read_args, read_kwargs = tree_map_only(OnDisk, OnDisk.value, (args, kwargs))
            return op(*read_args, **read_kwargs)

        if any(isinstance(operand, OnDisk) and operand.is_in_use for operand in tree_leaves((args, kwargs))):
            return run()
        if op._schema.name.endswith("_like"):  # a new tensor, which its maker will fill
            return run()
        if op._schema.is_mutable:
            raise NotImplementedError(f"transformers changes a weight by {op} as it loads, which is not followed")
        meta_args, meta_kwargs = tree_map_only(Tensor, _without_contents, (args, kwargs))
        meta_kwargs.pop("device", None)
        like = op(*meta_args, **meta_kwargs)
        if isinstance(like, Tensor):
            return OnDisk(like, run)
        return [OnDisk(part, partial(lambda index: run()[index], index)) for index, part in enumerate(like)]


def tensors_in(path: str) -> dict[str, Tensor]:
    if not path.endswith(".safetensors"):  # torch's own format, which is mapped into memory
        return {name: OnDisk(tensor, tensor.detach) for name, tensor in load_state_dict(path).items()}
    with safe_open(path, "pt") as file:
        names = file.keys()
        return {name: OnDisk(file.get_tensor(name), partial(_read, path, name)) for name in names}


def read_on_demand(model: nn.Module) -> None:
    """Has a loaded model's modules read their weights for each call, and drop them after it."""
    for module in model.modules():
        if weights := [weight for weight in module.state_dict(keep_vars=True).values() if isinstance(weight, OnDisk)]:
            module.register_forward_hook(partial(_let_go, weights))
        for weight in weights:
            weight.is_in_use = True


def _let_go(weights: list[OnDisk], *call: object) -> None:
    for weight in weights:
        weight.held = None


def _read(path: str, name: str) -> Tensor:
    """The file stays mapped only as long as the tensor lives."""
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def _without_contents(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
