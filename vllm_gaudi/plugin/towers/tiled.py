"""Defines a tower whose images are a number of equal tiles. It takes one at a time, so it has one size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from torch import Tensor
from vllm.model_executor.models.interfaces import SupportsMultiModal
from vllm.multimodal.inputs import MultiModalFieldElem, MultiModalFlatField, MultiModalKwargsItem

from vllm_gaudi.device.base import Device
from vllm_gaudi.features.images.tower import TowerLaunch
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.towers.whole import Sample, WholeTower, sizes_of


class TiledTower(WholeTower):
    def __init__(self, model: SupportsMultiModal, samples: Sequence[Sample], device: Device) -> None:
        super().__init__(model, samples, device)
        self._totals = _totals(samples)

    @staticmethod
    def fits(samples: Sequence[Sample]) -> bool:
        """The inputs have a row for each tile and state their number, and each tile gives as many tokens."""
        if not _fields_that_state(samples, lambda sample: _count_tiles(sample.data)):
            return False
        totals = _totals(samples)
        forms = {(tokens / _count_tiles(data), sizes_of(_tile(data, 0, totals))) for data, tokens in samples}
        return len(forms) == 1 and forms.pop()[0].is_integer()

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        tiles = _count_tiles(data)
        for index in range(tiles):
            yield from super().cut(_tile(data, index, self._totals), tokens // tiles)


def _axis_of_tiles(element: MultiModalFieldElem) -> int | None:
    return element.field.dim if isinstance(element.field, MultiModalFlatField) else None


def _count_tiles(data: MultiModalKwargsItem) -> int:
    """Gives 0 unless all inputs that have rows have equally many."""
    lengths = {
        of_type(element.data, Tensor).shape[axis] if axis else len(element.data)
        for element in data.values()
        if (axis := _axis_of_tiles(element)) is not None
    }
    return lengths.pop() if len(lengths) == 1 else 0


def _fields_that_state(samples: Sequence[Sample], number_of: Callable[[Sample], int]) -> set[str]:
    def states(sample: Sample, name: str) -> bool:
        element = sample.data[name]
        is_number = isinstance(element.data, Tensor) and element.data.numel() == 1 and _axis_of_tiles(element) is None
        return is_number and 0 < of_type(element.data, Tensor).item() == number_of(sample)

    return {name for name in samples[0].data if all(name in each.data and states(each, name) for each in samples)}


def _totals(samples: Sequence[Sample]) -> set[str]:
    """Names the inputs that count an image's tiles, or its tokens."""
    of_tiles = _fields_that_state(samples, lambda sample: _count_tiles(sample.data))
    return of_tiles | _fields_that_state(samples, lambda sample: sample.tokens)


def _tile(data: MultiModalKwargsItem, index: int, totals: set[str]) -> MultiModalKwargsItem:
    tile = MultiModalKwargsItem(data)
    tiles = _count_tiles(data)
    for name, element in data.items():
        axis = _axis_of_tiles(element)
        if name in totals:
            tile[name] = replace(element, data=of_type(element.data, Tensor) // tiles)
        elif axis == 0:
            tile[name] = replace(element, data=element.data[index : index + 1])
        elif axis:
            tile[name] = replace(element, data=of_type(element.data, Tensor).narrow(axis, index, 1))
    return tile
