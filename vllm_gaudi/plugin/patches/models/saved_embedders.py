"""Configures a model as sentence-transformers saved it. vLLM 0.26.0 and 0.36.0 need it.

0.26.0 knows only that library's older files. Both pass over a length limit in the newer ones, and over any module or
way of pooling that they lack, and then serve other vectors.
"""

from collections.abc import Callable

from vllm.config import ModelConfig

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.saved_embedder import VLLMS_MODES, read_embedder, refuse_unserved

_CONFIG = "vllm.config.model"


@patch(f"{_CONFIG}:get_pooling_config")
def read_pooling(original: Original, model: str, revision: str | None = "main") -> dict[str, object] | None:
    """Any other mode needs whole texts, as the mean does. The worker puts it in the mean's place."""
    saved = read_embedder(model, revision)
    if saved is None or not saved.modes:
        return original(model, revision)
    return {"use_activation": saved.is_normalized, "seq_pooling_type": VLLMS_MODES.get(saved.modes, "MEAN")}


@patch(f"{_CONFIG}:ModelConfig._get_encoder_config")
def read_length_limit(original: Original, config: ModelConfig) -> dict[str, object] | None:
    found = original(config)
    saved = read_embedder(config.model, config.revision)
    positions = getattr(config.hf_text_config, "max_position_embeddings", 0)
    if saved and saved.max_length and saved.max_length < positions:
        return {**(found or {}), "max_seq_length": saved.max_length}
    return found


@patch(f"{_CONFIG}:ModelConfig.embedding_size")
def read_width(original: Callable[..., int], config: ModelConfig) -> int:
    saved = read_embedder(config.model, config.revision)
    widths = [module.config["out_features"] for module in saved.head if module.kind == "Dense"] if saved else []
    return widths[-1] if widths else original(config)


@patch(f"{_CONFIG}:ModelConfig.__post_init__")
def finish_config(original: Callable[..., None], config: ModelConfig, *args: object, **kwargs: object) -> None:
    original(config, *args, **kwargs)
    saved = read_embedder(config.model, config.revision) if config.runner_type == "pooling" else None
    if saved is None:
        return
    refuse_unserved(saved, config)
    if len(saved.modules) == 1 and (activation := saved.settings.get("activation_fn")):  # of a reranker's scores
        config.hf_config.sentence_transformers = {"activation_fn": activation}
        config.hf_config.problem_type = None  # which vLLM would prefer
