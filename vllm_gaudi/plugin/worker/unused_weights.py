"""Lists the weights that a checkpoint may lack: those that vLLM builds and never uses, and biases."""

from collections.abc import Callable

from torch import nn
from transformers import PreTrainedModel
from vllm.model_executor.layers.linear import LinearBase


def excusing_unused(require_all: Callable[..., None]) -> Callable[..., None]:
    """Wraps the loader's check that the checkpoint had every weight."""

    def require_used(model: nn.Module, loaded: set[str] | None, *args: object, **kwargs: object) -> None:
        excused = _unused(model) | linear_biases(model).keys()
        require_all(model, None if loaded is None else loaded | excused, *args, **kwargs)

    return require_used


def linear_biases(model: nn.Module) -> dict[str, nn.Parameter]:
    """transformers takes one that is missing for zeros, a router's correction bias too."""
    return {
        name: parameter
        for prefix, layer in model.named_modules()
        if isinstance(layer, LinearBase)
        for name, parameter in layer.named_parameters(prefix, recurse=False)
        if name.endswith("bias")
    }


def _unused(model: nn.Module) -> set[str]:
    """A layer that reads another's cache has no keys to norm. transformers saves no such norm."""
    return {f"{name}.k_norm.weight" for name, owner in model.named_modules() if reads_another_cache(owner)}


def reads_another_cache(owner: nn.Module) -> bool:
    return any(getattr(child, "kv_sharing_target_layer_name", None) for child in owner.children())


def unused_layers(model: nn.Module) -> set[nn.Module]:
    """In transformers' own code an encoder is built with BERT's pooler, which only a classifier reads."""
    inner = getattr(model, "model", None)
    pooler = getattr(inner, "pooler", None)
    is_unused = isinstance(inner, PreTrainedModel) and not hasattr(model, "classifier")
    return set(pooler.modules()) if is_unused and pooler is not None else set()
