"""Gives vLLM's pooler the modules that sentence-transformers saved. Its own reader passes over what it cannot load."""

import io
from collections.abc import Sequence
from functools import partial
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.layers.pooler.seqwise import SequencePooler
from vllm.transformers_utils.repo_utils import get_hf_file_bytes
from vllm.v1.pool.metadata import PoolingMetadata

from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.features.pooling.saved_layers import LAYERS, pool_text
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.platform.saved_embedder import (
    VLLMS_MODES,
    SavedEmbedder,
    SavedModule,
    pools_as_saved,
    read_embedder,
)


def install_saved_head(pooler: Any, config: VllmConfig) -> None:
    model_config = config.model_config
    saved = read_embedder(model_config.model, model_config.revision)
    embedder = getattr(pooler, "poolers_by_task", {}).get("embed", pooler)
    if saved is None or "embed" not in embedder.get_supported_tasks():
        return
    modes = modes_on_the_host(model_config)
    if type(embedder) is not SequencePooler:
        refuse_any({"sentence-transformers' modules beside a pooler of the model's own": modes or saved.head})
        return
    if modes:
        del embedder.pooling
        embedder.pooling = partial(_pool_texts, modes)
    if saved.head:
        with_weights = config.load_config.load_format != "dummy"
        of_type(embedder.head, nn.Module).projector = _load_head(saved, model_config, with_weights).to(
            model_config.head_dtype
        )


def saved_width(model_config: ModelConfig, task: str) -> int | None:
    """Gives the width to which the library cuts this task's finished results, if it does."""
    saved = read_embedder(model_config.model, model_config.revision)
    return saved.settings.get("truncate_dim") if saved and task == "embed" else None


def modes_on_the_host(model_config: ModelConfig) -> tuple[str, ...]:
    """Gives the saved ways of pooling, unless they are just one that vLLM has."""
    saved = read_embedder(model_config.model, model_config.revision)
    return saved.modes if saved and pools_as_saved(model_config) and saved.modes not in VLLMS_MODES else ()


def saved_projector(model_config: ModelConfig) -> nn.Module | None:
    """Gives the saved layers after pooling, in float32, if there are any."""
    saved = read_embedder(model_config.model, model_config.revision)
    return _load_head(saved, model_config, with_weights=True) if saved and saved.head else None


def _pool_texts(modes: Sequence[str], states: Tensor, metadata: PoolingMetadata) -> Tensor:
    return torch.stack([pool_text(text, modes) for text in states.split(metadata.prompt_lens.tolist())])


def _load_head(saved: SavedEmbedder, model_config: ModelConfig, with_weights: bool) -> nn.Module:
    head = nn.Sequential()
    for module in saved.head:
        try:
            layer = LAYERS[module.kind](module.config)
            if with_weights and layer.state_dict():
                layer.load_state_dict(_read_weights(module, model_config))
        except Exception as error:
            raise StartupError(
                f"The model's {module.folder} cannot be loaded ({error!r}). Download it again."
            ) from error
        head.append(layer)
    return head.eval().requires_grad_(False)


def _read_weights(module: SavedModule, model_config: ModelConfig) -> dict[str, Tensor]:
    read = partial(get_hf_file_bytes, model=model_config.model, revision=model_config.revision)
    if data := read(f"{module.folder}/model.safetensors"):
        return safetensors.torch.load(data)
    if data := read(f"{module.folder}/pytorch_model.bin"):
        return torch.load(io.BytesIO(data), "cpu", weights_only=True)
    raise FileNotFoundError("model.safetensors")
