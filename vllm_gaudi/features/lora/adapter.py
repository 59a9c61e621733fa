"""Fits a saved adapter to the model, and cuts out this rank's share."""

import hashlib
import json
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vllm_gaudi.features.lora.expert_files import EXPERTS_MODULE, fit_experts
from vllm_gaudi.features.lora.experts import ExpertsShape
from vllm_gaudi.features.lora.linear import Pair, SlotSpace
from vllm_gaudi.features.lora.peft_files import AdapterError, Saved
from vllm_gaudi.weights.share import Span

Pairs = Sequence[Pair | None]


class Target(NamedTuple):
    """Says where the matrices of one of a checkpoint's modules go."""

    layer: int
    inputs: Span
    outputs: Mapping[int, Sequence[Span]]  # by projection of that layer: the rows that it has, in its order
    projections: int  # that the layer has
    prepare: Callable[[Pair], Pair] | None = None  # gives an equal term, in the form that the layer needs


class TableTarget(NamedTuple):
    weight: Tensor  # this rank's rows of the model's own, and any padding
    rows: Span
    place: int | None  # among those that have room for a table in each slot


@dataclass
class Targets:
    linear: dict[str, Target] = field(default_factory=dict)  # in the model's order
    tables: dict[str, TableTarget] = field(default_factory=dict)
    experts: dict[str, ExpertsShape] = field(default_factory=dict)  # by their decoder layer
    expert_rank: int = 0
    rename: Callable[[str], str] = str  # gives their name for a checkpoint's module
    layer_of: Callable[[str], str] = str  # gives the name of its decoder layer
    is_elsewhere: Callable[[str], bool] = lambda module: False  # on another stage of a pipeline


@dataclass(frozen=True, eq=False)
class Adapter:
    fingerprint: int  # equal on all ranks, and for equal weights
    pairs: Mapping[int, Pairs]  # by layer
    expert_pairs: Mapping[str, Pairs] = field(default_factory=dict)  # by decoder layer
    tables: Mapping[int, Tensor] = field(default_factory=dict)  # by place


class Fitted(NamedTuple):
    adapter: Adapter
    base_tables: dict[str, tuple[Tensor, Tensor]]  # by module: the adapter's rows, and the model's on the device

    def checked(self) -> Adapter:
        """It reads the device, so it must run between two steps."""
        for module, (saved, own) in self.base_tables.items():
            if not own.numel():
                raise AdapterError(f"its {module} cannot be compared with the model's, which is asleep")
            own = own.cpu()[: len(saved)]
            # Either may have been rounded to 16 bits on its way.
            if not (torch.equal(saved, own) or torch.allclose(saved, own, rtol=2**-6, atol=2**-14)):
                raise AdapterError(f"it was trained on other weights of {module} than the model's. Merge it")
        return self.adapter


class Fitter:
    def __init__(self, targets: Targets, space: SlotSpace) -> None:
        self._targets = targets
        self._rename = targets.rename
        self._space = space

    def __call__(self, whole: Saved) -> Fitted:
        needed = self._without_idle_modules(whole)
        saved = self._own_part(needed)
        pairs: dict[int, list[Pair | None]] = {}
        of_experts: dict[str, list[str]] = {}
        for module, (a, b) in saved.matrices.items():
            if self._is_of_experts(module):
                of_experts.setdefault(self._targets.layer_of(module), []).append(module)
                continue
            target = self._target(module, a, b)
            b = b.float() * saved.scale(module)
            own = pairs.setdefault(target.layer, [None] * target.projections)
            for projection, spans in target.outputs.items():
                own_b = torch.cat([b[rows.entries(1)] for rows in spans]).T
                pair = Pair(a[:, target.inputs.entries(1)], own_b)
                own[projection] = self._stored_pair(module, target.prepare(pair) if target.prepare else pair)
        expert_pairs = {layer: self._fit_experts(saved, layer, modules) for layer, modules in of_experts.items()}
        self._require_depth(needed)
        tables = dict(self._fit_tables(saved))
        base_tables = {
            module: (self._own_rows(module, table), self._table(module).weight)
            for module, table in saved.base_tables.items()
        }
        return Fitted(Adapter(_fingerprint(whole), *_paged_out((pairs, expert_pairs, tables))), base_tables)

    def _is_of_experts(self, module: str) -> bool:
        return bool(EXPERTS_MODULE.fullmatch(module)) and self._targets.layer_of(module) in self._targets.experts

    def _without_idle_modules(self, saved: Saved) -> Saved:
        """A module that changes nothing needs no slot. An adapter that has only such modules is still refused."""
        needed = {
            module: pair
            for module, pair in saved.matrices.items()
            if self._rename(module) in self._targets.linear
            or self._is_of_experts(module)
            or self._targets.is_elsewhere(module)
            or not saved.is_untrained(module)
        }
        return saved._replace(matrices=needed) if needed or saved.tables else saved

    def _own_part(self, saved: Saved) -> Saved:
        def own(by_module: dict[str, Any]) -> dict[str, Any]:
            return {module: each for module, each in by_module.items() if not self._targets.is_elsewhere(module)}

        return Saved(saved.config, own(saved.matrices), own(saved.tables), own(saved.base_tables))

    def _stored(self, module: str, matrix: Tensor) -> Tensor:
        stored = matrix.to(self._space.dtype, memory_format=torch.contiguous_format, copy=True)
        if not stored.isfinite().all():
            raise AdapterError(f"the weights of {module} are not finite in {self._space.dtype}")
        return stored

    def _stored_pair(self, module: str, pair: Pair | None) -> Pair | None:
        return pair and Pair(*(self._stored(module, half) for half in pair))

    def _target(self, module: str, a: Tensor, b: Tensor) -> Target:
        target = self._targets.linear.get(self._rename(module))
        if target is None:
            raise AdapterError(
                f"it changes {module}, which this model lacks or takes no adapter on. Only the language model's linear "
                "layers, embeddings and head do, within --lora-target-modules, and experts if they were given room: "
                "see VLLM_GAUDI_EXPERT_ADAPTERS"
            )
        rank = len(a)
        if rank > self._space.rank:
            raise AdapterError(f"{module} has rank {rank}, and --max-lora-rank is {self._space.rank}")
        needed = [[rank, target.inputs.whole], [next(iter(target.outputs.values()))[0].whole, rank]]
        if (found := [list(a.shape), list(b.shape)]) != needed:
            raise AdapterError(f"it is for another model: {module} has the shapes {found}, and not {needed}")
        return target

    def _fit_experts(self, saved: Saved, layer: str, modules: list[str]) -> list[Pair | None]:
        fitted = fit_experts(saved, modules, self._targets.experts[layer], self._targets.expert_rank)
        return [self._stored_pair(modules[0], pair) for pair in fitted]

    def _table(self, module: str) -> TableTarget:
        target = self._targets.tables.get(self._rename(module))
        if target is None:
            raise AdapterError(
                f"it has the whole of {module}. Only the embeddings and the head can be, within --lora-target-modules"
            )
        return target

    def _own_rows(self, module: str, table: Tensor) -> Tensor:
        target = self._table(module)
        needed = [target.rows.whole, target.weight.shape[1]]
        if list(table.shape) != needed:
            raise AdapterError(f"it is for another vocabulary: {module} is {list(table.shape)}, and not {needed}")
        return self._stored(module, table[target.rows.entries(1)])

    def _fit_tables(self, saved: Saved) -> Iterator[tuple[int, Tensor]]:
        for module, table in saved.tables.items():
            place = self._table(module).place
            if place is None:
                raise AdapterError(f"it has trained the whole of {module}. Start with VLLM_GAUDI_TRAINED_TABLES=1")
            yield place, self._own_rows(module, table)

    def _require_depth(self, saved: Saved) -> None:
        """An adapter for a model as wide as this one, but with fewer layers, fits in every other way."""
        config = saved.config
        if config.get("layers_to_transform") is not None or config.get("exclude_modules") or not saved.matrices:
            return
        deepest = max(map(_depth, saved.matrices))
        for last in (module for module in saved.matrices if f".{deepest}." in module):
            for depth in range(deepest + 1, max(map(_depth, self._targets.linear), default=0) + 1):
                module = last.replace(f".{deepest}.", f".{depth}.", 1)
                if self._rename(module) in self._targets.linear and saved.is_meant_to_change(module):
                    raise AdapterError(f"it is for another model, or cut short: it has nothing for {module}")
        names_layers = re.search(r"\.\d+\.", f"{config.get('target_modules')} {config.get('target_parameters')}")
        if any(map(EXPERTS_MODULE.fullmatch, saved.matrices)) and not names_layers:
            for layer in (layer for layer in self._targets.experts if _depth(layer) > deepest):
                raise AdapterError(f"it is for another model, or cut short: it has nothing for the experts of {layer}")


def _depth(name: str) -> int:
    return next((int(part) for part in name.split(".") if part.isdigit()), 0)


def _fingerprint(saved: Saved) -> int:
    digest = hashlib.blake2b(digest_size=7)

    def note(module: str, *tensors: Tensor) -> None:
        digest.update(module.encode())
        for tensor in tensors:
            digest.update(tensor.float().contiguous().numpy().data)

    digest.update(json.dumps(saved.config.get("alpha_pattern") or {}).encode())  # which also scales experts
    for module, (a, b) in saved.matrices.items():
        note(module, a, b.float() * saved.scale(module))
    for module, table in saved.tables.items():
        note(module, table)
    return 1 + int.from_bytes(digest.digest(), "big")


def _paged_out(parts: tuple) -> tuple:
    """Gives the same tensors, mapped from a file without a name.

    So the system keeps in memory only what it has room for.
    """
    with tempfile.NamedTemporaryFile() as file, torch.serialization.safe_globals([Pair]):
        torch.save(parts, file.name)
        return torch.load(file.name, mmap=True, weights_only=True)
