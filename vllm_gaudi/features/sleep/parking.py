"""Takes the memory from behind tensors, and gives them new memory later."""

import gc
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor


def memory_of(tensor: Tensor) -> int:
    """Gives what tensors have in common that share memory."""
    return tensor.untyped_storage()._cdata


class _Form(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Parked:
    """Holds all tensors over one piece of memory, while they are empty."""

    def __init__(self, tensors: list[Tensor], keep: bool) -> None:
        first = tensors[0]
        self.tensors = tensors
        count = first.untyped_storage().nbytes() // first.dtype.itemsize
        # A card has compiled the filling of a tensor in the shape in which it was made.
        whole = first if first.is_contiguous() and first.numel() == count else first.as_strided((count,), (1,), 0)
        self._shape = whole.shape
        self._forms = [_Form(each.shape, each.stride(), int(each.storage_offset())) for each in tensors]
        self._kept = whole.detach().cpu() if keep else None  # on the CPU it must not be among those that are emptied
        for tensor in tensors:
            empty(tensor)

    def restore(self) -> None:
        """What was not kept is zeros."""
        first = self.tensors[0]
        with torch.inference_mode(first.is_inference()):  # which graphs are guarded by
            whole = first.new_zeros(self._shape) if self._kept is None else self._kept.to(first.device)
            for tensor, form in zip(self.tensors, self._forms, strict=True):
                typed = whole if tensor.dtype == whole.dtype else whole.view(tensor.dtype)
                tensor.data = typed.as_strided(*form)


def empty(tensor: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = tensor.new_empty(0)


def sharers_of(tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
    """Gives every tensor of this process that shares memory with one of these, by that memory."""
    wanted = set(map(memory_of, tensors))
    found: dict[int, dict[int, Tensor]] = defaultdict(dict)
    for tensor in _all_tensors():
        if memory_of(tensor) in wanted:
            for each in (tensor, tensor if tensor._base is None else tensor._base):
                found[memory_of(tensor)][id(each)] = each
    assert found.keys() == wanted, "the garbage collector does not list all tensors"
    return {memory: list(by_id.values()) for memory, by_id in found.items()}


def _all_tensors() -> Iterator[Tensor]:
    was_frozen = gc.get_freeze_count()  # as vLLM has all that start-up made, which hides it here
    gc.unfreeze()
    gc.collect()
    objects = gc.get_objects()
    if was_frozen:
        gc.freeze()
    return (each for each in objects if type(each) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(each))
