"""Finds a model's weights wherever its layers keep them, and exchanges them for those of a like model."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from vllm_gaudi.features.sleep.parking import Parked, empty, memory_of, sharers_of

Path = tuple[object, ...]  # of attributes, keys and indexes
_OUR_PACKAGE = __name__.partition(".")[0]


def tensors_in(owner: object, device: str) -> dict[Path, Tensor]:
    """Packed matrices and experts are no parameters, so it also looks within our own objects."""
    seen: set[int] = set()

    def find(value: object, path: Path) -> Iterator[tuple[Path, Tensor]]:
        if isinstance(value, Tensor):
            if value.device.type == device and value.numel():
                yield path, value
            return
        if isinstance(value, nn.Module) or (_is_ours(value) and not isinstance(value, tuple)):
            if id(value) in seen:
                return
            seen.add(id(value))
            value = getattr(value, "__dict__", None)
        if isinstance(value, dict | list | tuple):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                yield from find(item, (*path, key))

    return dict(find(owner, ()))


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == _OUR_PACKAGE


class LiveWeights:
    """It must be made before any feature has changed the model. What a feature replaces is no weight."""

    def __init__(self, models: Sequence[nn.Module | None], device: str) -> None:
        found = tensors_in(tuple(models), device)
        self._device = device
        self._references = {path: weakref.ref(tensor) for path, tensor in found.items()}
        self._forms = {path: (tensor.shape, tensor.dtype) for path, tensor in found.items()}
        self._memory_bytes = {path: tensor.untyped_storage().nbytes() for path, tensor in found.items()}
        self._parked: dict[int, tuple[Parked, list[Path]]] = {}
        self.are_lost = False

    def _live(self) -> dict[Path, Tensor]:
        return {path: tensor for path, reference in self._references.items() if (tensor := reference()) is not None}

    def _paths_by_memory(self) -> dict[int, list[Path]]:
        paths = defaultdict(list)
        for path, tensor in self._live().items():
            paths[memory_of(tensor)].append(path)
        return paths

    @property
    def held_bytes(self) -> int:
        live = self._live()
        return sum(live[paths[0]].untyped_storage().nbytes() for paths in self._paths_by_memory().values())

    def park(self, keep: bool) -> None:
        """Memory that a feature has widened is always kept, since no checkpoint has the rest of it."""
        if self._parked:
            return
        live = self._live()
        paths_by_memory = self._paths_by_memory()
        for memory, sharers in sharers_of(live.values()).items():
            paths = paths_by_memory[memory]
            is_widened = sharers[0].untyped_storage().nbytes() != self._memory_bytes[paths[0]]
            self._parked[memory] = (Parked(sharers, keep or is_widened), paths)
        self.are_lost = not keep

    def restore(self) -> None:
        """Those that are lost get their memory only with their new values."""
        while self._parked and not self.are_lost:
            self._parked.popitem()[1][0].restore()

    def require_alike(self, models: Sequence[nn.Module | None]) -> None:
        fresh = tensors_in(tuple(models), self._device)
        forms = {path: (tensor.shape, tensor.dtype) for path, tensor in fresh.items()}
        for path in forms.keys() | self._forms.keys():
            if forms.get(path) != self._forms.get(path):
                name = ".".join(str(step) for step in path[1:] if step not in ("_modules", "_parameters", "_buffers"))
                raise ValueError(f"They are stored in another form than those that are served, as in {name}.")

    @torch.inference_mode()
    def take(self, models: Sequence[nn.Module | None]) -> None:
        """Empties those models as it goes, so that the device never holds much of both."""
        fresh = tensors_in(tuple(models), self._device)
        live = self._live()
        awake = [(None, paths) for paths in self._paths_by_memory().values()]
        for parked, paths in self._parked.values() if self._parked else awake:
            if parked is not None:
                parked.restore()
            wholes = [path for path in paths if live[path].nbytes == live[path].untyped_storage().nbytes()]
            for path in wholes[:1] or paths:
                live[path].data.copy_(fresh[path])
            for path in paths:
                empty(fresh[path])
        self._parked.clear()
        self.are_lost = False
