"""From vLLM's config to a runner. A model is loaded, adopted, compiled by regions, and wrapped, in that order."""

from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context

from vllm_gaudi.cache.card import CardCache
from vllm_gaudi.cache.exact import ExactCache
from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.cache.paged import PagedCache
from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.cache.state.rows import RowState
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.errors import StartupError
from vllm_gaudi.model.layer_inputs import owner_of_layer_inputs
from vllm_gaudi.model.regions import compile_regions
from vllm_gaudi.model.residual import install_zero_residual
from vllm_gaudi.plugin.adopt.adopters import adopt_model
from vllm_gaudi.plugin.adopt.attention import adopted_attention
from vllm_gaudi.plugin.worker import memory
from vllm_gaudi.plugin.worker.cache_groups import plan_groups
from vllm_gaudi.plugin.worker.cpu_weights import halve_weights
from vllm_gaudi.plugin.worker.positions import require_every_position
from vllm_gaudi.plugin.worker.weights import load_weights
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import probe
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.step.buckets import SMALLEST, Buckets, Limits
from vllm_gaudi.step.user_buckets import user_ladders


def build_model(config: Any, device: Device, settings: Settings) -> nn.Module:
    with memory.out_of_memory(device, "loading the weights", memory.WEIGHT_FLAGS):
        model = load_weights(config, device, settings)
        adopt_model(model, config.compilation_config.static_forward_context.values(), device)
    if isinstance(device, Cpu) and not config.model_config.enforce_eager:
        halve_weights(model, memory.free_host_share(device, config) // 4)
    return model


@torch.inference_mode()
def build_runner(model: nn.Module, config: Any, device: Device, settings: Settings) -> Runner:
    """The runner starts with a tiny cache, enough to check the residual wrapper and to measure a step."""
    compiler = Compiler(device, enabled=not config.model_config.enforce_eager, verify_replay=settings.verify_replay)
    model_scope = partial(override_forward_context, create_forward_context(None, config))
    with memory.out_of_memory(device, "setting up the runner", memory.STEP_FLAGS):
        cache = _build_cache(model, config, compiler, settings)
        cache.allocate(SMALLEST)
        compiled = compile_regions(_text_model(model), compiler, attention_layers, cache.buckets.most_tokens)
        runner = Runner(compiled, cache, _sampler_config(config), compiler, model_scope)
        require_every_position(runner)
        if settings.zero_residual and compiler.enabled:
            install_zero_residual(compiled.first_layers, partial(probe, runner), _all_ranks_agree)
    return runner


def _text_model(model: Any) -> nn.Module:
    """Some multimodal wrappers feed the layers from buffers of their own, in slices. Text needs none of that."""
    feeds_layers = hasattr(model, "deepstack_input_embeds") or owner_of_layer_inputs(model) is not None
    return model.get_language_model() if feeds_layers and hasattr(model, "get_language_model") else model


def _build_cache(model: nn.Module, config: Any, compiler: Compiler, settings: Settings) -> PagedCache:
    layers = attention_layers(model)
    scheduler = config.scheduler_config
    block_size = config.cache_config.block_size
    max_length = config.model_config.max_model_len
    limits = Limits(
        max_tokens=min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * max_length),
        max_rows=scheduler.max_num_seqs,
        max_length=max_length,
        block_size=block_size,
        gather_blocks=_least_of_ranks(memory.gather_blocks(compiler.device, layers, block_size)),
        fewest_rows=compiler.device.fewest_rows,
        fewest_tokens=compiler.device.fewest_tokens,
    )
    buckets = Buckets(limits, user_ladders(settings, limits))
    groups = plan_groups(adopted_attention(model), config)
    state = _build_state(model, config, buckets, compiler)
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
    return SamplerConfig(
        vocabulary=vocabulary,
        max_logprobs=vocabulary if model.max_logprobs < 0 else min(model.max_logprobs, vocabulary),
        processed=model.logprobs_mode.startswith("processed"),
        normalize=model.logprobs_mode.endswith("logprobs"),
        seed=(model.seed or 0) + (config.parallel_config.data_parallel_index << 64),  # replicas must not draw alike
    )


def _all_ranks_agree(agreed: bool) -> bool:
    return bool(_least_of_ranks(agreed))


def _least_of_ranks(value: int) -> int:
    least = torch.tensor([int(value)], device="cpu")
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group=get_tp_group().cpu_group)
    return int(least)
