"""From vLLM's config to a runner. A model is loaded, adopted, compiled by regions, and wrapped, in that order."""

import copy
import gc
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from vllm.config import set_current_vllm_config
from vllm.distributed import get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context

from vllm_gaudi.cache.base import Cache
from vllm_gaudi.cache.card import CardCache
from vllm_gaudi.cache.encoder.card import CardEncoder
from vllm_gaudi.cache.encoder.exact import ExactEncoder
from vllm_gaudi.cache.encoder.layer import encoder_layers
from vllm_gaudi.cache.exact import ExactCache
from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.device.host import limit_threads
from vllm_gaudi.errors import StartupError, unsupported
from vllm_gaudi.images.placing import ImagePlacer
from vllm_gaudi.lora.linear import SlotSpace
from vllm_gaudi.lora.slots import AdapterSlots
from vllm_gaudi.model.layer_inputs import owner_of_layer_inputs
from vllm_gaudi.model.regions import CompiledModel, compile_regions
from vllm_gaudi.model.residual import install_zero_residual
from vllm_gaudi.plugin.adopt.adopters import adopt_model
from vllm_gaudi.plugin.adopt.attention import adopted_attention
from vllm_gaudi.plugin.adopt.large_scores import mark_large_scores
from vllm_gaudi.plugin.adopt.lora import add_low_ranks
from vllm_gaudi.plugin.adopt.moe import compile_kernels_without_eager_form
from vllm_gaudi.plugin.adopt.rotary_tables import tabulate_rotaries
from vllm_gaudi.plugin.compat import installed
from vllm_gaudi.plugin.platform.speculation import HEADS, MODELS
from vllm_gaudi.plugin.worker import memory
from vllm_gaudi.plugin.worker.adapters import AdapterLibrary
from vllm_gaudi.plugin.worker.cache_groups import plan_groups
from vllm_gaudi.plugin.worker.cpu_weights import halve_weights
from vllm_gaudi.plugin.worker.drafters import build_drafter, config_for_drafter, connect_head
from vllm_gaudi.plugin.worker.encoder import compile_encoder, takes_token_types
from vllm_gaudi.plugin.worker.images import Vision, build_vision, takes_media, with_images
from vllm_gaudi.plugin.worker.pipeline import all_states, as_stage, open_link
from vllm_gaudi.plugin.worker.pooling import HostPooler
from vllm_gaudi.plugin.worker.positions import require_every_position
from vllm_gaudi.plugin.worker.weights import load_weights
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import probe
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.speculation.draft_model import DraftModel
from vllm_gaudi.step.buckets import SMALLEST, Buckets, Limits
from vllm_gaudi.step.user_buckets import user_ladders


class Models(NamedTuple):
    target: nn.Module
    drafter: nn.Module | None

    def cached_layers(self) -> dict[str, nn.Module]:
        """By the names under which vLLM's planner gets them."""
        of_drafter = adopted_attention(self.drafter) if self.drafter else {}
        return adopted_attention(self.target) | {f"drafter.{name}": layer for name, layer in of_drafter.items()}


def build_models(config: Any, device: Device, settings: Settings) -> Models:
    limit_threads(memory.local_workers(config))
    plain = copy.copy(config)
    plain.lora_config = None  # or vLLM's layers would prepare for its own kernels
    target = _build_model(plain, config.model_config, device, settings)
    asked = config.speculative_config
    if asked is None or asked.method not in MODELS:
        return Models(target, None)
    drafter = _build_model(config_for_drafter(plain), asked.draft_model_config, device, settings)
    if asked.method in HEADS:
        connect_head(drafter, _language_model(target), config)
        gc.collect()  # the tables that it gave up refer to themselves, and would take their memory from the cache
    return Models(target, drafter)


def _build_model(config: Any, model_config: Any, device: Device, settings: Settings) -> nn.Module:
    with set_current_vllm_config(config), memory.out_of_memory(device, "loading the weights", memory.WEIGHT_FLAGS):
        model = load_weights(config, model_config, device, settings)
        adopt_model(model, config.compilation_config.static_forward_context.values(), device)
        if isinstance(device, Card) and model_config.using_transformers_backend():
            tabulate_rotaries(model, model_config, device)
        if isinstance(device, Card) and model_config.dtype == torch.bfloat16:
            mark_large_scores(model, settings.softmax == "fp32", _any_rank_says)
    return model


@torch.inference_mode()
def build_runner(
    models: Models, config: Any, device: Device, settings: Settings
) -> tuple[Runner, AdapterLibrary | None, HostPooler | None]:
    """The runner starts with a tiny cache, enough to check the residual wrapper and to measure a step."""
    compiler = Compiler(device, enabled=not config.model_config.enforce_eager, verify_replay=settings.verify_replay)
    model_scope = partial(override_forward_context, create_forward_context(None, config))
    if not compiler.enabled and device.type == Card.type:  # a planned card runs no kernel
        compile_kernels_without_eager_form(nn.ModuleList(filter(None, models)), Compiler(device))
    pooler = _build_pooler(models.target, config)
    vision = None
    if takes_media(config.model_config):
        with memory.out_of_memory(device, "setting up the image tower", memory.IMAGE_FLAGS), model_scope():
            vision = build_vision(models.target, config, compiler, settings)
    if isinstance(device, Cpu) and compiler.enabled:
        traced = (_language_model(models.target) if vision else models.target, models.drafter)  # a tower is not
        halve_weights(nn.ModuleList(filter(None, traced)), memory.free_host_share(device, config) // 4)
    with memory.out_of_memory(device, "making room for adapters", memory.ADAPTER_FLAGS):
        slots, library = _build_adapters(models.target, config, compiler) if config.lora_config else (None, None)
    with memory.out_of_memory(device, "setting up the runner", memory.STEP_FLAGS):
        cache = _build_cache(models, config, compiler, settings, vision is not None)
        cache.allocate(SMALLEST)
        compiled = _compile(models.target, vision, compiler, cache.buckets.most_tokens)
        if link := open_link():
            compiled = as_stage(compiled, link, config.model_config.dtype, device)
        drafter = config.speculative_config and build_drafter(models.drafter, config, cache, model_scope, compiler)
        head = pooler.config if pooler else _sampler_config(config)
        images = ImagePlacer(vision.pool, cache.buckets.limits, config.model_config.is_mm_prefix_lm) if vision else None
        runner = Runner(compiled, cache, head, compiler, model_scope, drafter, slots, images, link)
        require_every_position(runner)
        if settings.zero_residual and compiler.enabled:
            own_probe = partial(probe, runner, all_states) if link else partial(probe, runner)
            install_zero_residual(compiled.first_layers, own_probe, _all_ranks_agree)
            if isinstance(drafter, DraftModel):
                install_zero_residual(
                    drafter.model.first_layers, partial(probe, runner, drafter.follow), _all_ranks_agree
                )
    return runner, library, pooler


def _build_pooler(model: Any, config: Any) -> HostPooler | None:
    is_encoder = bool(encoder_layers(model))
    if config.model_config.runner_type != "pooling":
        if is_encoder:
            raise unsupported("generating with attention that is not causal")
        return None
    pooler = HostPooler(model.pooler, config)
    pooler.require_whole_texts(config, is_encoder, takes_media(config.model_config))
    return pooler


def _compile(model: nn.Module, vision: Vision | None, compiler: Compiler, most_tokens: int) -> CompiledModel:
    if encoder_layers(model):
        return compile_encoder(model, compiler, most_tokens)
    compiled = compile_regions(_text_model(model), compiler, attention_layers, most_tokens)
    return with_images(compiled, model, vision.sample) if vision else compiled


def _build_adapters(model: nn.Module, config: Any, compiler: Compiler) -> tuple[AdapterSlots, AdapterLibrary]:
    lora = config.lora_config
    space = SlotSpace(lora.max_loras, lora.max_lora_rank, config.model_config.dtype)
    layers, fit = add_low_ranks(model, space, lora.target_modules, compiler)
    slots = AdapterSlots(layers, space, config.scheduler_config.max_num_seqs, compiler.device)
    slots.warm_up()
    return slots, AdapterLibrary(fit)


def _language_model(model: Any) -> nn.Module:
    return model.get_language_model() if hasattr(model, "get_language_model") else model


def _text_model(model: Any) -> nn.Module:
    """Some multimodal wrappers feed the layers from buffers of their own, in slices. We feed them ourselves."""
    feeds_layers = hasattr(model, "deepstack_input_embeds") or owner_of_layer_inputs(model) is not None
    return _language_model(model) if feeds_layers else model


def _build_cache(models: Models, config: Any, compiler: Compiler, settings: Settings, images: bool) -> Cache:
    layers = [layer for model in filter(None, models) for layer in attention_layers(model)]
    drafts = config.num_speculative_tokens
    method = config.speculative_config and config.speculative_config.method
    scheduler = config.scheduler_config
    block_size = config.cache_config.block_size
    max_length = config.model_config.max_model_len
    scheduled_tokens = min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * max_length)
    limits = Limits(
        max_tokens=scheduled_tokens + scheduler.max_num_seqs * drafts,  # drafts that are not scheduled are padding
        max_rows=scheduler.max_num_seqs,
        max_length=max_length,
        block_size=block_size,
        gather_blocks=_least_of_ranks(memory.gather_blocks(compiler.device, layers, block_size, 1 + drafts)),
        fewest_rows=compiler.device.fewest_rows,
        fewest_tokens=compiler.device.fewest_tokens,
        drafts=drafts,
        drafts_by_model=method in MODELS,
        token_extras=method in HEADS or config.lora_config is not None,
        token_types=takes_token_types(models.target),
        image_slots=images,
        axis_shifts=images and config.model_config.uses_mrope,
    )
    buckets = Buckets(limits, user_ladders(settings, limits))
    if two_way := encoder_layers(models.target):
        if isinstance(compiler.device, Cpu):
            return ExactEncoder(two_way, buckets, compiler.device)
        return CardEncoder(two_way, buckets, compiler)
    groups = plan_groups(models.cached_layers(), config)
    state = _build_state(models.target, config, buckets, compiler)
    if isinstance(compiler.device, Cpu):
        return ExactCache(layers, buckets, compiler.device, groups, state)
    return CardCache(layers, buckets, compiler, groups, state)


def _build_state(model: nn.Module, config: Any, buckets: Buckets, compiler: Compiler) -> RowState | None:
    layers = state_layers(model)
    if not layers:
        return None
    if config.cache_config.enable_prefix_caching:  # it is off for each model that vLLM knows to have state
        raise StartupError("This model has state layers, which cached blocks lack. Pass --no-enable-prefix-caching.")
    memory.require_room_for_state(compiler.device, config, layers, attention_layers(model))
    return RowState(layers, buckets, compiler)


def _sampler_config(config: Any) -> SamplerConfig:
    model = config.model_config
    vocabulary = model.get_vocab_size()
    reasoning = config.reasoning_config if config.reasoning_config and config.reasoning_config.enabled else None
    ends = (reasoning.reasoning_end_token_ids, installed.natural_thinking_end(config)) if reasoning else ()
    return SamplerConfig(
        vocabulary=vocabulary,
        max_logprobs=vocabulary if model.max_logprobs < 0 else min(model.max_logprobs, vocabulary),
        processed=model.logprobs_mode.startswith("processed"),
        normalize=model.logprobs_mode.endswith("logprobs"),
        seed=(model.seed or 0) + (config.parallel_config.data_parallel_index << 64),  # replicas must not draw alike
        thinking_start=tuple(reasoning.reasoning_start_token_ids) if reasoning else (),
        thinking_ends=tuple(dict.fromkeys(tuple(end) for end in ends if end)),
    )


def _all_ranks_agree(agreed: bool) -> bool:
    return bool(_least_of_ranks(agreed))


def _any_rank_says(yes: bool) -> bool:
    return not _all_ranks_agree(not yes)


def _least_of_ranks(value: int) -> int:
    least = torch.tensor([int(value)], device="cpu")
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group=get_tp_group().cpu_group)
    return int(least)
