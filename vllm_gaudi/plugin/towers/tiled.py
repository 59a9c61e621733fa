"""Defines a tower whose images are a number of equal tiles. It takes one at a time, so it has one size."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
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
        self._count_fields = _count_fields(samples)

    @staticmethod
    def fits(samples: Sequence[Sample]) -> bool:
        """The inputs have a row for each tile and state their number, and each tile gives as many tokens."""
        count_fields = _count_fields(samples)
        if not count_fields:
            return False
        forms = {(tokens / _count_tiles(data), sizes_of(_tile(data, 0, count_fields))) for data, tokens in samples}
        return len(forms) == 1 and forms.pop()[0].is_integer()

    def cut(self, data: MultiModalKwargsItem, tokens: int) -> Iterator[TowerLaunch]:
        tiles = _count_tiles(data)
        for index in range(tiles):
            yield from super().cut(_tile(data, index, self._count_fields), tokens // tiles)


def _is_by_tile(element: MultiModalFieldElem) -> bool:
    return isinstance(element.field, MultiModalFlatField) and element.field.dim == 0


def _count_tiles(data: MultiModalKwargsItem) -> int:
    """Gives 0 unless all inputs that have rows have equally many."""
    lengths = {len(element.data) for element in data.values() if _is_by_tile(element)}
    return lengths.pop() if len(lengths) == 1 else 0


def _count_fields(samples: Sequence[Sample]) -> list[str]:
    def states_count(data: MultiModalKwargsItem, name: str) -> bool:
        value = data[name].data
        if not isinstance(value, Tensor) or value.numel() != 1 or _is_by_tile(data[name]):
            return False
        return 0 < value.item() == _count_tiles(data)

    return [name for name in samples[0].data if all(states_count(sample.data, name) for sample in samples)]


def _tile(data: MultiModalKwargsItem, index: int, count_fields: Sequence[str]) -> MultiModalKwargsItem:
    tile = MultiModalKwargsItem(data)
    for name, element in data.items():
        if name in count_fields:
            tile[name] = replace(element, data=torch.ones_like(of_type(element.data, Tensor)))
        elif _is_by_tile(element):
            tile[name] = replace(element, data=element.data[index : index + 1])
    return tile
