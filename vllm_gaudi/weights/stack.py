"""Uploads one matrix of each expert into a stack as it arrives, so that the device never holds two copies."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vllm_gaudi.ops.packed import Matrix, tensors_of, view_of, with_each_tensor
from vllm_gaudi.weights.formats import Format
from vllm_gaudi.weights.incoming import IncomingMatrix, Projection
from vllm_gaudi.weights.packing import Packing, copy_of


class IncomingStack:
    """Where the device wants no stack, or the matrices differ in form, each gets tensors of its own."""

    def __init__(self, layout: Format, projections: Sequence[Sequence[Projection]], packing: Packing) -> None:
        """`projections` are those of each expert."""
        self._device = packing.device
        self._stacks = packing.stacks
        self._on_host = replace(packing, device=packing.host)
        self._stack: Matrix | None = None
        self._placed: dict[int, Matrix] = {}
        self.incoming = [_Member(self, index, layout, own, self._on_host) for index, own in enumerate(projections)]

    def make_up(self) -> None:
        first = self.incoming[0]
        made_up = IncomingMatrix(first.layout, first.projections, self._on_host)
        made_up.make_up()
        for index in range(len(self.incoming)):
            self.place(index, made_up.take())

    def place(self, index: int, matrix: Matrix) -> None:
        if self._stacks and not self._placed:
            self._stack = with_each_tensor(matrix, self._room_for_all)
        elif self._stack is not None and _form_of(matrix) != _form_of(next(iter(self._placed.values()))):
            self._placed = {other: copy_of(view) for other, view in self._placed.items()}
            self._stack = None
        if self._stack is None:
            self._placed[index] = with_each_tensor(matrix, lambda tensor: tensor.to(self._device, copy=True))
            return
        self._placed[index] = view_of(self._stack, index)
        for view, tensor in zip(tensors_of(self._placed[index]), tensors_of(matrix), strict=True):
            view.view(-1).copy_(tensor.view(-1))

    def _room_for_all(self, tensor: Tensor) -> Tensor:
        return torch.empty(len(self.incoming), *tensor.shape, dtype=tensor.dtype, device=self._device)

    def take(self) -> tuple[list[Matrix], Matrix | None]:
        """Gives each expert's matrix and any stack, once the whole checkpoint has been read."""
        for index, incoming in enumerate(self.incoming):
            if index not in self._placed:
                incoming.take()
        return [self._placed[index] for index in range(len(self.incoming))], self._stack


class _Member(IncomingMatrix):
    def __init__(
        self, stack: IncomingStack, index: int, layout: Format, projections: Sequence[Projection], packing: Packing
    ) -> None:
        super().__init__(layout, projections, packing)
        self._stack_of_all = stack
        self._index = index

    def _pack(self) -> Matrix:
        """It keeps nothing itself."""
        self._stack_of_all.place(self._index, super()._pack())
        return torch.empty(0, device="cpu")


def _form_of(matrix: Matrix) -> object:
    return with_each_tensor(matrix, lambda tensor: (tensor.shape, tensor.dtype))  # type: ignore[arg-type, return-value]
