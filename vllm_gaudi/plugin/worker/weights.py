"""Builds a model and loads its weights, with vLLM's own loader."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from vllm.model_executor.model_loader import get_model_loader
from vllm.model_executor.parameter import BasevLLMParameter

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.adopt.moe import register_moe


def load_weights(config: Any, device: Device) -> nn.Module:
    register_moe()
    loader = get_model_loader(config.load_config)
    if hasattr(loader, "get_all_weights"):
        loader.get_all_weights = _one_at_a_time(loader.get_all_weights, device)
    model = loader.load_model(vllm_config=config, model_config=config.model_config).requires_grad_(False)
    for weight in model.parameters():
        if isinstance(weight, BasevLLMParameter):  # needed only to load, it runs Python on every touch of a launch
            weight.__class__ = nn.Parameter
    return model


def _one_at_a_time(read_weights: Callable[..., Iterator[Any]], device: Device) -> Callable[..., Iterator[Any]]:
    """A card queues its copies, and each holds memory until it is done."""

    def read_and_wait(*args: Any, **kwargs: Any) -> Iterator[Any]:
        for weight in read_weights(*args, **kwargs):
            yield weight
            device.synchronize()

    return read_and_wait
