"""Configures a drafter that is a model, and connects a head to its target."""

import copy
import inspect
from typing import Any

from torch import Tensor
from vllm.config import VllmConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.interfaces import supports_eagle3

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.errors import StartupError, unsupported
from vllm_gaudi.model.regions import decoder_layers
from vllm_gaudi.plugin.compat.settled import of_type, present


def config_for_drafter(config: VllmConfig) -> VllmConfig:
    """A head is built under its target's config, and a draft model as if it were served by itself."""
    asked = present(config.speculative_config)
    own = copy.copy(config)
    own.load_config = asked.draft_load_config or config.load_config
    own.compilation_config = copy.copy(config.compilation_config)
    own.compilation_config.static_forward_context = {}  # its layers may have the same names as the target's
    own.cache_config = copy.copy(config.cache_config)
    model = asked.draft_model_config
    has_layer_types = getattr(model.hf_text_config, "layer_types", None)
    own.cache_config.sliding_window = None if has_layer_types else model.get_sliding_window()
    if asked.method == "draft_model":
        own.model_config = model
        own.speculative_config = None
        own.quant_config = VllmConfig.get_quantization_config(model, own.load_config)
    return own


def connect_head(head: Any, target: Any, config: VllmConfig) -> None:
    """Lends a head the embeddings and output layer that it lacks, and has the target keep the states that it reads."""
    if not {"input_ids", "positions", "hidden_states"} <= set(inspect.signature(head.forward).parameters):
        raise unsupported(f"the drafter {type(head).__name__}")
    tables = [layer for layer in target.modules() if isinstance(layer, VocabParallelEmbedding)]
    embeddings = next(layer for layer in tables if not isinstance(layer, ParallelLMHead))
    output_layer = next((layer for layer in tables if isinstance(layer, ParallelLMHead)), embeddings)
    asked = present(config.speculative_config)
    has_checkpoint = (asked.draft_load_config or config.load_config).load_format != "dummy"
    for name, own in list(head.named_modules()):
        is_output = isinstance(own, ParallelLMHead)
        is_own = getattr(head, "has_own_lm_head" if is_output else "has_own_embed_tokens", False)
        if not isinstance(own, VocabParallelEmbedding) or is_own:
            continue
        lent = output_layer if is_output else embeddings
        if own.weight.shape == lent.weight.shape:
            head.set_submodule(name, lent)
        elif has_checkpoint:
            needed = list(of_type(own.weight, Tensor).shape)
            raise StartupError(
                f"The drafter has no weights for {name}, and the target's do not have its shape, {needed}."
            )
    if not any(layer is output_layer or isinstance(layer, ParallelLMHead) for layer in head.modules()):
        head.lm_head = output_layer
    if asked.method == "eagle3" and getattr(head.model, "use_aux_hidden_state", True):
        _keep_inner_states(target, head)


def _keep_inner_states(target: Any, head: Any) -> None:
    is_fit = supports_eagle3(target)
    if not is_fit:
        raise unsupported(f"EAGLE-3 for {type(target).__name__}")
    named = getattr(head.config, "eagle_config", None) or {}
    layers = (
        getattr(head.config, "eagle_aux_hidden_state_layer_ids", None)
        or named.get("eagle_aux_hidden_state_layer_ids")
        or target.get_eagle3_default_aux_hidden_state_layers()
    )
    depth = len(decoder_layers(target, attention_layers))
    wanted = getattr(head.model, "num_aux_hidden_states", len(layers))
    if len({layer for layer in layers if 0 <= layer <= depth}) != wanted:
        raise StartupError(
            f"The drafter does not fit its target: it reads {wanted} different layers, named as {list(layers)}, "
            f"and the target has {depth}."
        )
    target.set_aux_hidden_state_layers(tuple(layers))
