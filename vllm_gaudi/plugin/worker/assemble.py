"""From vLLM's config to a runner whose model is loaded, adopted and wrapped."""

from functools import partial
from typing import Any

import torch
from torch import nn
from vllm.distributed import get_tp_group
from vllm.forward_context import create_forward_context, override_forward_context
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.parameter import BasevLLMParameter

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Cpu, Device
from vllm_gaudi.model.regions import Decoder, attention_layers
from vllm_gaudi.model.residual import install_zero_residual
from vllm_gaudi.plugin.adopt.moe import adopt_experts, register_moe
from vllm_gaudi.plugin.adopt.norm_and_rotary import adopt_layers
from vllm_gaudi.plugin.worker.cpu_weights import halve_weights
from vllm_gaudi.plugin.worker.memory import STEP_FLAGS, free_host_share, gather_blocks, out_of_memory
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.warmup import probe
from vllm_gaudi.sampling.sampler import SamplerConfig
from vllm_gaudi.step.buckets import SMALLEST, Buckets, Limits
from vllm_gaudi.step.user_buckets import user_ladders


def load_weights(config: Any, device: Device) -> nn.Module:
    register_moe()
    with out_of_memory("loading the weights", "Raise --tensor-parallel-size, or use a smaller model or --dtype"):
        model = get_model(vllm_config=config).requires_grad_(False)
        for weight in model.parameters():
            if isinstance(weight, BasevLLMParameter):  # needed only to load, it runs Python on every touch of a launch
                weight.__class__ = nn.Parameter
        adopt_layers(model, device)
        adopt_experts(model, device.kernels)
    if isinstance(device, Cpu) and not config.model_config.enforce_eager:
        halve_weights(model, free_host_share(device, config) // 4)
    return model


def build_buckets(model: nn.Module, config: Any, device: Device, settings: Settings) -> Buckets:
    scheduler, block_size = config.scheduler_config, config.cache_config.block_size
    length = config.model_config.max_model_len
    limits = Limits(
        max_tokens=min(scheduler.max_num_batched_tokens, scheduler.max_num_seqs * length),
        max_rows=scheduler.max_num_seqs,
        max_length=length,
        block_size=block_size,
        gather_blocks=_least_of_ranks(gather_blocks(device, attention_layers(model), block_size)),
    )
    return Buckets(limits, user_ladders(settings, limits))


@torch.inference_mode()
def build_runner(model: nn.Module, config: Any, device: Device, settings: Settings) -> Runner:
    """The runner starts with a tiny cache, enough to check the residual wrapper and to measure a step."""
    buckets = build_buckets(model, config, device, settings)
    compiler = Compiler(device, enabled=not config.model_config.enforce_eager)
    context = partial(override_forward_context, create_forward_context(None, config))
    with out_of_memory("setting up the runner", STEP_FLAGS):
        decoder = Decoder(model, buckets, compiler, context)
        decoder.allocate_cache(SMALLEST)
        runner = Runner(decoder, buckets, _sampler_config(config))
        if settings.zero_residual and compiler.enabled:
            install_zero_residual(
                decoder.first_layers,
                partial(probe, runner),
                decoder.zeros_like,
                all_ranks=lambda agreed: bool(_least_of_ranks(agreed)),
            )
    return runner


def _sampler_config(config: Any) -> SamplerConfig:
    model = config.model_config
    vocabulary = model.get_vocab_size()
    return SamplerConfig(
        vocabulary=vocabulary,
        top_logprobs=vocabulary if model.max_logprobs < 0 else min(model.max_logprobs, vocabulary),
        processed=model.logprobs_mode.startswith("processed"),
        normalize=model.logprobs_mode.endswith("logprobs"),
        seed=(model.seed or 0) + (config.parallel_config.data_parallel_index << 64),  # replicas must not draw alike
    )


def _least_of_ranks(value: int) -> int:
    least = torch.tensor([int(value)], device="cpu")
    torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN, group=get_tp_group().cpu_group)
    return int(least)
