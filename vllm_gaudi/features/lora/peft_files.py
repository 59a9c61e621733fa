"""Reads an adapter's folder as peft saves it, and refuses the kinds that are more than W + scale * B A, or a new W."""

import json
import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

_MATRIX = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.weight)?")
_TABLE = re.compile(r"(?:base_model\.model\.)?(.+?)(?:\.modules_to_save|(\.base_layer|\.original_module))?\.weight")
_NOT_APPLIED = {
    "use_dora": "DoRA",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activation by tokens",
    "trainable_token_indices": "trained tokens",
    "arrow_config": "Arrow routing",
}
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal", "mica", "nora")


class AdapterError(ValueError):
    """The message completes "The adapter cannot be used:"."""


class Saved(NamedTuple):
    config: dict[str, Any]
    matrices: dict[str, tuple[Tensor, Tensor]]  # A and B, by the name of their module
    tables: dict[str, Tensor]  # the weights of modules that were trained whole
    base_tables: dict[str, Tensor]  # the base model's embeddings and head, which peft saves beside an adapter for them

    def scale(self, module: str, rank: int | None = None) -> float:
        """A parameter that is no module has its `rank` given."""
        patterns = self.config.get("alpha_pattern") or {}
        own_alphas = (alpha for pattern, alpha in patterns.items() if _is_named(module, pattern))
        rank = rank or len(self.matrices[module][0])
        return next(own_alphas, self.config["lora_alpha"]) / (
            math.sqrt(rank) if self.config.get("use_rslora") else rank
        )

    def is_untrained(self, module: str) -> bool:
        """peft starts each B as zeros, and it stays so in a part that training never ran, such as a tower."""
        return not self.matrices[module][1].any()

    def is_meant_to_change(self, module: str) -> bool:
        named = self.config.get("target_modules") or []
        if isinstance(named, str):
            return re.fullmatch(named, module) is not None
        return any(f".{module}".endswith(f".{name}") for name in named)


def _is_named(module: str, pattern: str) -> bool:
    """A router is no linear layer in transformers, so peft knows it by its weight."""
    return any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in (module, f"{module}.weight"))


def read_saved(folder: Path) -> Saved:
    config = _read(folder / "adapter_config.json", lambda file: json.loads(file.read_bytes()))
    _refuse_other_kinds(config)
    if (folder / "adapter_model.bin").exists() and not (folder / "adapter_model.safetensors").exists():
        tensors = _read(folder / "adapter_model.bin", lambda file: torch.load(file, "cpu", weights_only=True))
    else:  # not mapped, since the file may be overwritten
        tensors = _read(folder / "adapter_model.safetensors", lambda file: safetensors.torch.load(file.read_bytes()))

    halves: dict[str, dict[str, Tensor]] = {}
    tables: dict[str, Tensor] = {}
    base_tables: dict[str, Tensor] = {}
    for name, tensor in sorted(tensors.items()):
        is_matrix = tensor.dim() >= 2 and tensor.numel() and tensor.is_floating_point()
        if is_matrix and (half := _MATRIX.fullmatch(name)):
            halves.setdefault(half[1], {})[half[2]] = tensor
        elif is_matrix and (table := _TABLE.fullmatch(name)):
            is_trained = not table[2] and _is_trained_whole(table[1], config)
            (tables if is_trained else base_tables)[table[1]] = tensor
        else:
            raise AdapterError(f"{name} is no low-rank matrix, embedding or head, and only those are applied")
    if not (halves or tables):
        raise AdapterError("it holds no weights")
    for module, own in halves.items():
        if len(own) < 2:
            raise AdapterError(f"{module} has only one of lora_A and lora_B")
    matrices = {module: (own["A"], own["B"]) for module, own in sorted(halves.items())}
    return Saved(config, matrices, tables, base_tables)


def _is_trained_whole(module: str, config: dict[str, Any]) -> bool:
    """peft may keep the head tied to trained embeddings, and then names only those."""
    named = tuple(config.get("modules_to_save") or ())
    return module.endswith(named) or bool(named and config.get("ensure_weight_tying"))


def _read(file: Path, parse: Callable[[Path], Mapping[str, Any]]) -> dict[str, Any]:
    try:
        return dict(parse(file))
    except Exception as error:
        raise AdapterError(f"its {file.name} cannot be read ({error})") from error


def _refuse_other_kinds(config: dict[str, Any]) -> None:
    if config.get("peft_type") not in (None, "LORA"):
        raise AdapterError(f"it is of the type {config['peft_type']}, and only LORA is applied")
    if not isinstance(config.get("lora_alpha"), int | float):
        raise AdapterError("its adapter_config.json has no number for lora_alpha")
    variants = {key: key for key in config if key.startswith("use_") and key != "use_rslora"}
    for key, meaning in {**variants, **_NOT_APPLIED}.items():
        if config.get(key):
            raise AdapterError(f"vllm_gaudi does not apply {meaning} ({key}). Merge the adapter into the model")
    if config.get("bias") not in (None, "none"):
        raise AdapterError("vllm_gaudi does not apply biases. Merge the adapter into the model")
    start = config.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"it was trained on base weights that {start} may have changed. Convert it to plain LoRA with peft"
        )
