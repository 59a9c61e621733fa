"""Reads what sentence-transformers saves beside a model's own files, in its older form and in today's."""

from __future__ import annotations

import functools
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, NamedTuple

from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.features.pooling.saved_layers import MODES, SENTENCE, is_known_layer

if TYPE_CHECKING:
    from vllm.config import ModelConfig

Json = dict[str, Any]
VLLMS_MODES: dict[tuple[str, ...], str] = {("cls",): "CLS", ("lasttoken",): "LAST", ("mean",): "MEAN"}
_OLDER_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class SavedModule(NamedTuple):
    kind: str  # the name of its class, without the package
    folder: str
    config: Json


class SavedEmbedder(NamedTuple):
    modules: list[SavedModule]
    settings: Json  # of the whole model
    text_settings: Json  # of its first module, the transformer
    max_length: int | None

    @property
    def pooling(self) -> SavedModule | None:
        return next((module for module in self.modules if module.kind == "Pooling"), None)

    @property
    def modes(self) -> tuple[str, ...]:
        """Gives the ways of pooling whose results are joined. There are none if the model does not pool."""
        if self.pooling is None:
            return ()
        config = self.pooling.config
        flagged = [mode for flag, mode in _OLDER_MODE_FLAGS.items() if config.get(flag)]
        named = config.get("pooling_mode") or flagged or "mean"
        return (named,) if isinstance(named, str) else tuple(named)

    @property
    def is_normalized(self) -> bool:
        return self.modules[-1].kind == "Normalize"

    @property
    def head(self) -> list[SavedModule]:
        """Gives the modules after pooling, but for a last Normalize, which a request may turn off."""
        if self.pooling is None:
            return []
        return self.modules[self.modules.index(self.pooling) + 1 : -1 if self.is_normalized else None]


@functools.cache
def read_embedder(model: str, revision: str | None) -> SavedEmbedder | None:
    """Gives None for a model that the library did not save."""

    def read(name: str) -> Any:
        return get_hf_file_to_dict(name, model, revision) or {}

    if not file_or_path_exists(model, "modules.json", revision) or not (listed := read("modules.json")):
        return None
    modules = []
    for entry in listed["modules"] if isinstance(listed, dict) else listed:
        folder = PurePosixPath(entry.get("path", ""))
        if folder.is_absolute() or ".." in folder.parts:
            raise StartupError(f"The modules.json of {model} names {folder}, which is outside the model's folder.")
        config = read(f"{folder}/config.json") if folder.parts else {}
        modules.append(SavedModule(entry["type"].rpartition(".")[2], str(folder), config))
    text_settings = read("sentence_bert_config.json")
    processing = text_settings.get("processing_kwargs") or {}
    max_length = (
        {**processing.get("common", {}), **processing.get("text", {})}.get("max_length")
        or text_settings.get("max_seq_length")
        or read("tokenizer_config.json").get("model_max_length")
    )
    return SavedEmbedder(modules, read("config_sentence_transformers.json"), text_settings, max_length)


def pools_as_saved(model_config: ModelConfig) -> bool:
    """It does unless --pooler-config names a way of pooling."""
    return model_config._pooler_config_sources["seq_pooling_type"] == "sentence_transformers"


def refuse_unserved(saved: SavedEmbedder, model_config: ModelConfig) -> None:
    """Refuses a model whose results would not be those of the library."""
    if saved.pooling is None:  # --hf-overrides makes vLLM's own classifiers and sparse embedders of some such models
        others = () if model_config.hf_overrides else saved.modules[1:]
        refuse_any({f"sentence-transformers' module {module.kind} without --hf-overrides": True for module in others})
        return
    unknown = [
        *saved.modules[1 : saved.modules.index(saved.pooling)],
        *(module for module in saved.head if not is_known_layer(module.kind, module.config)),
    ]
    last = saved.modules[-1]
    if last.config.get("module_input_name", SENTENCE) != SENTENCE:
        unknown.append(last)
    refuse_any(
        {
            **{f"sentence-transformers' module {module.kind} as {module.folder} has it": True for module in unknown},
            **{f"pooling by {mode}": mode not in MODES for mode in saved.modes},
        }
    )
    if pools_as_saved(model_config) and (change := _change_to_texts(saved, saved.pooling)):
        flag = f"""--pooler-config '{{"seq_pooling_type": "{VLLMS_MODES.get(saved.modes)}"}}'"""
        advice = f" If clients send each text as the model should see it, pass {flag}."
        raise StartupError(
            f"sentence-transformers {change} for this model, and the server does not."
            + (advice if saved.modes in VLLMS_MODES else "")
        )


def _change_to_texts(saved: SavedEmbedder, pooling: SavedModule) -> str | None:
    prompts = saved.settings.get("prompts") or {}
    if default := prompts.get(saved.settings.get("default_prompt_name")):
        return f"puts {default!r} before each text"
    if "message" in saved.text_settings.get("modality_config", ()):
        return "puts each text into the chat template"
    if any(prompts.values()) and not pooling.config.get("include_prompt", True) and saved.modes != ("lasttoken",):
        return "leaves a text's prompt out of the pooling"
    return None
