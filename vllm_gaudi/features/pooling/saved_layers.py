"""Defines the modules that sentence-transformers puts after a transformer. They run on the host."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

SavedConfig = Mapping[str, Any]
SENTENCE = "sentence_embedding"  # the library's name for the pooled vector


def _weighted_mean(states: Tensor) -> Tensor:
    weights = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return weights @ states / weights.sum()


MODES: dict[str, Callable[[Tensor], Tensor]] = {
    "cls": lambda states: states[0],
    "lasttoken": lambda states: states[-1],
    "max": lambda states: states.amax(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


def pool_text(states: Tensor, modes: Sequence[str]) -> Tensor:
    """Reduces one text's [tokens, hidden] in each of these ways, and joins the results."""
    return torch.cat([MODES[mode](states.float()) for mode in modes])


def _activation_of(config: SavedConfig) -> type[nn.Module] | None:
    package, _, name = config.get("activation_function", "torch.nn.Tanh").rpartition(".")
    return getattr(nn, name, None) if f"{package}.".startswith("torch.nn.") else None


class _Dense(nn.Module):
    def __init__(self, config: SavedConfig) -> None:
        super().__init__()
        inputs, outputs = config["in_features"], config["out_features"]
        activation = _activation_of(config)
        assert activation is not None
        self.linear = nn.Linear(inputs, outputs, bias=config.get("bias", True))
        self.activation_function = activation()
        self.residual: nn.Module | None = None
        if config.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        projected = self.activation_function(self.linear(vectors))
        return projected if self.residual is None else projected + self.residual(vectors)


class _LayerNorm(nn.Module):
    def __init__(self, config: SavedConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config["dimension"])

    def forward(self, vectors: Tensor) -> Tensor:
        return self.norm(vectors)


class _Normalize(nn.Module):
    def __init__(self, config: SavedConfig) -> None:
        super().__init__()

    def forward(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors, dim=-1)


# Each is built from its saved config, and names its parameters as the saved weights do.
LAYERS: dict[str, Callable[[SavedConfig], nn.Module]] = {
    "Dense": _Dense,
    "Dropout": nn.Identity,
    "LayerNorm": _LayerNorm,
    "Normalize": _Normalize,
}


def is_known_layer(kind: str, config: SavedConfig) -> bool:
    """Says whether it is one of `LAYERS`, and maps the pooled vector to the pooled vector."""
    ends = {config.get(name) or SENTENCE for name in ("module_input_name", "module_output_name")}
    return kind in LAYERS and ends == {SENTENCE} and _activation_of(config) is not None
