"""Builds a runner from vLLM's config. A model is loaded, adopted, compiled by regions, and wrapped, in that order."""

import copy
import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.config import ModelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.layers import rotary_embedding

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.cache.card import CardCache
from vllm_gaudi.cache.cpu import CpuCache
from vllm_gaudi.cache.encoder.card import CardEncoder
from vllm_gaudi.cache.encoder.cpu import CpuEncoder
from vllm_gaudi.cache.encoder.layer import encoder_layers
from vllm_gaudi.cache.layer import LayerAttention, attention_layers
from vllm_gaudi.cache.sparse.cache import SparseCache
from vllm_gaudi.cache.sparse.layer import SparseAttention
from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.device.host import limit_threads
from vllm_gaudi.errors import StartupError, refuse_any
from vllm_gaudi.model.compiled import CompiledModel
from vllm_gaudi.model.layer_inputs import owner_of_layer_inputs
from vllm_gaudi.model.regions import compile_regions
from vllm_gaudi.model.residual import install_zero_residual
from vllm_gaudi.plugin.adopt.adopters import adopt_model
from vllm_gaudi.plugin.adopt.attention import CachedLayer, adopted_attention
from vllm_gaudi.plugin.adopt.large_scores import mark_large_scores
from vllm_gaudi.plugin.adopt.moe import launch_experts_apart
from vllm_gaudi.plugin.adopt.transformers_backend import adopt_transformers_parts
from vllm_gaudi.plugin.features.feature import STEP_FLAGS, Assembly, Feature, Setup
from vllm_gaudi.plugin.features.listed import FEATURES
from vllm_gaudi.plugin.platform.images import takes_media
from vllm_gaudi.plugin.platform.local_workers import local_workers
from vllm_gaudi.plugin.platform.speculation import HEADS, MODELS
from vllm_gaudi.plugin.worker import memory
from vllm_gaudi.plugin.worker.cache_groups import plan_groups
from vllm_gaudi.plugin.worker.cpu_weights import halve_weights
from vllm_gaudi.plugin.worker.draft_models import config_for_drafter, connect_head
from vllm_gaudi.plugin.worker.encoder import compile_encoder
from vllm_gaudi.plugin.worker.positions import require_every_position
from vllm_gaudi.plugin.worker.weights import Weights, load_weights
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import probe
from vllm_gaudi.runner.tokens import PlainTokens
from vllm_gaudi.step.buckets import SMALLEST, Buckets, Limits
from vllm_gaudi.step.user_buckets import user_ladders


class Models(NamedTuple):
    target: nn.Module
    drafter: nn.Module | None

    def cached_layers(self) -> dict[str, CachedLayer]:
        """Gives them by the names under which vLLM's planner gets them."""
        of_drafter = adopted_attention(self.drafter) if self.drafter else {}
        return adopted_attention(self.target) | {f"drafter.{name}": layer for name, layer in of_drafter.items()}


def build_models(config: VllmConfig, device: Device, settings: Settings, weights: Weights | None = None) -> Models:
    """`weights` take the place of the target's checkpoint."""
    limit_threads(local_workers(config))
    plain = copy.copy(config)
    plain.lora_config = None  # or vLLM's layers would prepare for its own kernels
    target = _build_model(plain, config.model_config, device, settings, weights)
    asked = config.speculative_config
    if asked is None or asked.method not in MODELS:
        return Models(target, None)
    drafter = _build_model(config_for_drafter(plain), asked.draft_model_config, device, settings)
    refuse_any({"a drafter with state layers": state_layers(drafter)})
    if asked.method in HEADS:
        connect_head(drafter, _language_model(target), config)
        gc.collect()  # the tables that it gave up refer to themselves, and would take their memory from the cache
    return Models(target, drafter)


def _build_model(
    config: VllmConfig, model_config: ModelConfig, device: Device, settings: Settings, weights: Weights | None = None
) -> nn.Module:
    rotary_embedding._ROPE_DICT.clear()  # or it would share rotary layers with an earlier model, which we have changed
    with set_current_vllm_config(config), memory.out_of_memory(device, "loading the weights", memory.WEIGHT_FLAGS):
        model = load_weights(config, model_config, device, settings, weights)
        adopt_model(model, config.compilation_config.static_forward_context.values(), device)
        adopt_transformers_parts(model, model_config, device)
        rounds_scores = isinstance(device, Card) and model_config.dtype == torch.bfloat16
        mark_large_scores(model, rounds_scores, settings.softmax == "fp32", _any_rank_says)
    return model


@torch.inference_mode()
def build_runner(
    models: Models, config: VllmConfig, device: Device, settings: Settings
) -> tuple[Runner, list[Feature]]:
    """The runner starts with a tiny cache, enough to check the residual wrapper and to measure a step."""
    compiler = Compiler(device, enabled=not config.model_config.enforce_eager, verify_replay=settings.verify_replay)
    model_scope = partial(override_forward_context, create_forward_context(None, config))
    halve_on_cpu(models, config, device)

    setup = Setup(config, settings, compiler, model_scope, *models)
    features = [_make(feature, setup) for feature in FEATURES if feature.is_on(config)]
    with memory.out_of_memory(device, "setting up the runner", STEP_FLAGS):
        cache = _build_cache(models, setup, features)
        cache.allocate(SMALLEST)
        launch_experts_apart(nn.ModuleList(filter(None, models)), cache.buckets, compiler)
        assembly = Assembly(cache, _compile(models.target, compiler, cache.buckets.most_tokens), PlainTokens(cache))
        for feature in features:
            feature.build(assembly)
        assert assembly.head is not None, "no feature has given a head"
        runner = Runner(assembly.model, cache, assembly.tokens, assembly.head, assembly.parts, compiler, model_scope)
        require_every_position(runner)
        if settings.zero_residual and compiler.enabled:
            install_zero_residual(assembly.model.first_layers, partial(probe, runner), _all_ranks_agree)
            for stack in assembly.other_stacks:
                install_zero_residual(stack.first_layers, partial(probe, runner, stack.run), _all_ranks_agree)
    return runner, features


def halve_on_cpu(models: Models, config: VllmConfig, device: Device) -> None:
    if isinstance(device, Cpu) and not config.model_config.enforce_eager:
        without_tower = _language_model(models.target) if takes_media(config.model_config) else models.target
        traced = nn.ModuleList(filter(None, (without_tower, models.drafter)))
        halve_weights(traced, memory.free_host_share(device, config) // 4)


def _make(feature: type[Feature], setup: Setup) -> Feature:
    with memory.out_of_memory(setup.compiler.device, feature.doing, feature.memory_advice):
        return feature(setup)


def _compile(model: nn.Module, compiler: Compiler, most_tokens: int) -> CompiledModel:
    if encoder_layers(model):
        return compile_encoder(model, compiler, most_tokens)
    return compile_regions(_text_model(model), compiler, attention_layers, most_tokens)


def _language_model(model: Any) -> nn.Module:
    return model.get_language_model() if hasattr(model, "get_language_model") else model


def _text_model(model: Any) -> nn.Module:
    """Some multimodal wrappers feed the layers from buffers of their own, in slices. We feed them ourselves."""
    feeds_layers = hasattr(model, "deepstack_input_embeds") or owner_of_layer_inputs(model) is not None
    return _language_model(model) if feeds_layers else model


def _limits(layers: list[LayerAttention], setup: Setup, features: Sequence[Feature]) -> Limits:
    device = setup.compiler.device
    scheduler = setup.config.scheduler_config
    max_length = setup.config.model_config.max_model_len
    limits = Limits(
        max_tokens=min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * max_length),
        max_rows=scheduler.max_num_seqs,
        max_length=max_length,
        block_size=setup.config.cache_config.block_size,
        gather_blocks=0,  # which depends on the other sizes
        fewest_rows=SMALLEST if state_layers(setup.model) else device.fewest_rows,  # each row's state is read
        fewest_tokens=device.fewest_tokens,
        shares_blocks=bool(setup.config.cache_config.enable_prefix_caching),
        heads=max((layer.spec.heads for layer in layers), default=1),
    )
    for feature in features:
        limits = feature.widen(limits)
    gather_blocks = memory.gather_blocks(device, layers, limits.block_size, limits.decode_query_len)
    return replace(limits, gather_blocks=least_of_ranks(gather_blocks))


def _build_cache(models: Models, setup: Setup, features: Sequence[Feature]) -> Cache:
    config = setup.config
    compiler = setup.compiler
    layers = [layer for model in filter(None, models) for layer in attention_layers(model)]
    limits = _limits(layers, setup, features)
    buckets = Buckets(limits, user_ladders(setup.settings, limits))
    if two_way := encoder_layers(models.target):
        if isinstance(compiler.device, Cpu):
            return CpuEncoder(two_way, buckets, compiler.device)
        return CardEncoder(two_way, buckets, compiler)
    if any(isinstance(layer, SparseAttention) for layer in layers):
        refuse_any({"sparse attention beside state layers": state_layers(models.target)})
        return SparseCache(layers, buckets, compiler)
    groups = plan_groups(models.cached_layers(), config)
    state = _build_state(models.target, config, buckets, compiler)
    if isinstance(compiler.device, Cpu):
        return CpuCache(layers, buckets, compiler.device, groups, state)
    return CardCache(layers, buckets, compiler, groups, state)


def _build_state(model: nn.Module, config: VllmConfig, buckets: Buckets, compiler: Compiler) -> RowState | None:
    layers = state_layers(model)
    if not layers:
        return None
    if config.cache_config.enable_prefix_caching and not config.model_config.is_hybrid:  # so no snapshot would be kept
        raise StartupError("vLLM does not know that this model has state layers. Pass --no-enable-prefix-caching.")
    memory.require_room_for_state(compiler.device, config, layers, attention_layers(model))
    return RowState(layers, buckets, compiler)


def _all_ranks_agree(agreed: bool) -> bool:
    return bool(least_of_ranks(agreed))


def _any_rank_says(yes: bool) -> bool:
    return not _all_ranks_agree(not yes)


def least_of_ranks(value: int) -> int:
    least = torch.tensor([int(value)], device="cpu")
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group=get_tp_group().cpu_group)
    return int(least)
