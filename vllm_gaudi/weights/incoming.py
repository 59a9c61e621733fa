"""Collects a matrix's tensors as a checkpoint is read, and packs it as soon as the last is there.

So the device never holds more than its final weights, and the host little more than one matrix.
"""

import weakref
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vllm_gaudi.errors import StartupError
from vllm_gaudi.ops.packed import Matrix, ScaledMatrix
from vllm_gaudi.weights.decode import decode
from vllm_gaudi.weights.formats import PLAIN, Format, Stored
from vllm_gaudi.weights.packing import Packing, copy_of
from vllm_gaudi.weights.share import Share, cut

_PLAIN_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_SMALL_EXPONENT = 115
_REPAIR = "Download or quantize the model again."
_made_up: MutableMapping[object, Matrix] = weakref.WeakValueDictionary()  # one matrix of each form


@dataclass
class Projection:
    """It is what the checkpoint takes for one matrix. Several of them, such as q, k and v, may be stacked into one."""

    name: str
    share: Share
    tensors: dict[str, Tensor] = field(default_factory=dict)
    arrived: set[str] = field(default_factory=set)
    is_plain: bool = False  # checkpoints leave some layers unquantized, and do not always say which


class IncomingMatrix:
    def __init__(self, layout: Format, projections: Sequence[Projection], packing: Packing) -> None:
        self.layout = layout
        self.projections = projections
        self.packing = packing
        self._packed: Matrix | None = None

    def add(self, index: int, name: str, tensor: Tensor, share: Share | None = None) -> None:
        """Takes in one tensor of one projection. It needs a `share` if the checkpoint has it stacked with others."""
        layout = self.layout
        projection = self.projections[index]
        stored = next((stored for stored in layout.awaited if stored.name == name), None)
        if name == layout.assumed_zeros and (tensor != tensor.flatten()[0]).any():
            raise StartupError(
                f'The {name} of {projection.name} differ. Set "sym" to false in the checkpoint\'s config.'
            )
        if name == PLAIN.name and layout.scales and (tensor.dtype in _PLAIN_DTYPES or not stored):
            stored = PLAIN
            projection.is_plain = True
        if stored is None:
            return
        projection.arrived.add(name)
        if projection.is_plain and layout.scales and layout.scales.name in projection.arrived:
            raise StartupError(f"{projection.name} has {layout.scales.name}, but unquantized weights. {_REPAIR}")
        if self._packed is None:
            tensor = tensor.to(self.packing.host)
            projection.tensors[name] = cut(projection.name, layout, stored, tensor, share or projection.share)
            if not any(self._missing(each, layout.awaited) for each in self.projections):
                self._packed = self._pack()

    def make_up(self) -> None:
        """Makes the weights up, for runs without a checkpoint."""
        layout = self.layout
        form = (layout, self.packing, *(projection.share for projection in self.projections))
        if (alike := _made_up.get(form)) is not None:
            self._packed = copy_of(alike)
            return
        for index, projection in enumerate(self.projections):
            for stored in layout.needed:
                value = torch.tensor(1e-4) if stored.dtype is None else torch.tensor(int(stored is layout.codes))
                if layout.is_mxfp4 and stored is layout.scales:
                    value = torch.tensor(_SMALL_EXPONENT)
                value = value.to(self.packing.host, stored.dtype or torch.float32)
                self.add(index, stored.name, value.expand(projection.share.whole_shape(stored)))
        _made_up[form] = self.take()

    def take(self) -> Matrix:
        """Gives the matrix, once the whole checkpoint has been read."""
        if self._packed is None:
            for projection in self.projections:
                if missing := " and ".join(self._missing(projection, self.layout.needed)):
                    raise StartupError(f"The checkpoint lacks {missing} of {projection.name}. {_REPAIR}")
            self._packed = self._pack()
        return self._packed

    def _missing(self, projection: Projection, wanted: Sequence[Stored]) -> list[str]:
        return [] if projection.is_plain else [each.name for each in wanted if each.name not in projection.arrived]

    def _pack(self) -> Matrix:
        parts = [self._decode(projection) for projection in self.projections]
        quantized = [part for part in parts if isinstance(part, ScaledMatrix)]
        if len(quantized) == len(parts):
            packed = self.packing(self.layout, self._stack(quantized), self._input_scale())
        else:
            weights = [part.float() if isinstance(part, Tensor) else part.widened(torch.float32) for part in parts]
            packed = self.packing.plain(torch.cat(weights))
        for projection in self.projections:
            projection.tensors.clear()
        return packed

    def _decode(self, projection: Projection) -> Tensor | ScaledMatrix:
        if projection.is_plain:
            return projection.tensors[PLAIN.name]
        matrix = decode(self.layout, projection.tensors, projection.share)
        if not matrix.scales.isfinite().all():
            source = self.layout.scales or PLAIN
            raise StartupError(f"The {source.name} of {projection.name} is not finite. {_REPAIR}")
        if not matrix.scales.any() and matrix.codes.float().std() > 0:
            raise StartupError(f"The scales of {projection.name} are all 0. {_REPAIR}")
        groups = matrix.groups
        if groups is not None and not 0 <= groups.min() <= groups.max() < matrix.scales.shape[1]:
            raise StartupError(f"The g_idx of {projection.name} names groups that have no scale. {_REPAIR}")
        return matrix

    def _stack(self, parts: Sequence[ScaledMatrix]) -> ScaledMatrix:
        first = parts[0]
        if len(parts) == 1:
            return first
        if not all(_are_equal(part.groups, first.groups) for part in parts):
            raise StartupError(
                f"{self.projections[0].name} runs as one matrix with its neighbours, but their g_idx differ. "
                "Use a checkpoint without activation order."
            )
        zeros = [part.zeros for part in parts if part.zeros is not None]
        codes = torch.cat([part.codes for part in parts])
        scales = torch.cat([part.scales for part in parts])
        return ScaledMatrix(codes, scales, torch.cat(zeros) if zeros else None, first.groups)

    def _input_scale(self) -> Tensor | None:
        """The projections share their input, so the greatest serves all."""
        stored = self.layout.input_scale
        if stored is None:
            return None
        scales = [projection.tensors[stored.name].float().reshape(()) for projection in self.projections]
        for projection, scale in zip(self.projections, scales, strict=True):
            if not (scale.isfinite() and max(scales) > 0):
                raise StartupError(f"The {stored.name} of {projection.name} is not finite and above 0. {_REPAIR}")
        return torch.stack(scales).max()


def _are_equal(one: Tensor | None, other: Tensor | None) -> bool:
    return one is other if one is None or other is None else torch.equal(one, other)
