"""Fits a saved adapter to the model, and cuts out this rank's share."""

import hashlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.features.lora.linear import Pair, SlotSpace
from vllm_gaudi.features.lora.peft_files import AdapterError, Saved
from vllm_gaudi.weights.share import Span


class Target(NamedTuple):
    """Says where the matrices of one of a checkpoint's modules go."""

    layer: int
    inputs: Span
    outputs: Mapping[int, Span]  # by projection of that layer
    projections: int  # that the layer has


@dataclass(frozen=True, eq=False)
class Adapter:
    fingerprint: int  # equal on all ranks, and for equal weights
    pairs: Mapping[int, Sequence[Pair | None]]  # by layer


class Fitter:
    def __init__(self, targets: Mapping[str, Target], rename: Callable[[str], str], space: SlotSpace) -> None:
        """`targets` are in the model's order. `rename` gives their name for a checkpoint's module."""
        self._targets = targets
        self._rename = rename
        self._space = space

    def __call__(self, saved: Saved) -> Adapter:
        digest = hashlib.blake2b(digest_size=7)
        pairs: dict[int, list[tuple[Tensor, Tensor] | None]] = {}
        saved = self._without_idle_modules(saved)
        for module, (a, b) in saved.matrices.items():
            target = self._target(module, a, b)
            a = a.to(self._space.dtype)
            b = (b.float() * saved.scale(module)).to(self._space.dtype)
            if not (a.isfinite().all() and b.isfinite().all()):
                raise AdapterError(f"the weights of {module} are not finite in {self._space.dtype}")
            digest.update(module.encode())
            for matrix in (a, b):
                digest.update(matrix.flatten().view(torch.uint8).numpy().data)
            own = pairs.setdefault(target.layer, [None] * target.projections)
            for projection, rows in target.outputs.items():
                own[projection] = (a[:, target.inputs.entries(1)].clone(), b[rows.entries(1)].T.clone())
        self._require_depth(saved)
        fitted = {layer: [pair and Pair(*pair) for pair in own] for layer, own in _paged_out(pairs).items()}
        return Adapter(1 + int.from_bytes(digest.digest(), "big"), fitted)

    def _without_idle_modules(self, saved: Saved) -> Saved:
        """A module that changes nothing needs no slot. An adapter that has only such modules is still refused."""
        needed = {
            module: pair
            for module, pair in saved.matrices.items()
            if self._rename(module) in self._targets or not saved.is_untrained(module)
        }
        return saved._replace(matrices=needed) if needed else saved

    def _target(self, module: str, a: Tensor, b: Tensor) -> Target:
        target = self._targets.get(self._rename(module))
        if target is None:
            raise AdapterError(
                f"it changes {module}, which this model lacks or takes no adapter on. Only the linear layers of "
                "attention and dense MLPs do, within --lora-target-modules: no experts, routers, embeddings, head, "
                "or layers that every rank holds whole"
            )
        rank = len(a)
        if rank > self._space.rank:
            raise AdapterError(f"{module} has rank {rank}, and --max-lora-rank is {self._space.rank}")
        needed = [[rank, target.inputs.whole], [next(iter(target.outputs.values())).whole, rank]]
        if (found := [list(a.shape), list(b.shape)]) != needed:
            raise AdapterError(f"it is for another model: {module} has the shapes {found}, and not {needed}")
        return target

    def _require_depth(self, saved: Saved) -> None:
        """An adapter for a model as wide as this one, but with fewer layers, fits in every other way."""
        config = saved.config
        if config.get("layers_to_transform") is not None or config.get("exclude_modules"):
            return
        deepest = max(saved.matrices, key=_depth)
        for depth in range(_depth(deepest) + 1, max(map(_depth, self._targets)) + 1):
            module = deepest.replace(f".{_depth(deepest)}.", f".{depth}.", 1)
            if self._rename(module) in self._targets and saved.is_meant_to_change(module):
                raise AdapterError(f"it is for another model, or cut short: it has nothing for {module}")


def _depth(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdigit()), 0)


def _paged_out(pairs: dict[int, list]) -> dict[int, list]:
    """Gives the same pairs, mapped from a file without a name.

    So the system keeps in memory only what it has room for.
    """
    with tempfile.NamedTemporaryFile() as file:
        torch.save(pairs, file.name)
        return torch.load(file.name, mmap=True, weights_only=True)
