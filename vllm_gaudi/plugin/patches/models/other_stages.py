"""Keeps a model from loading or running the layers of a pipeline's other stages. vLLM 0.26.0 and 0.36.0 need it.

Most model classes skip those layers themselves. Granite 4.0-H's looks their weights up, and calls their placeholders.
"""

from collections.abc import Callable, Iterable

from torch import Tensor, nn

from vllm_gaudi.plugin.patches.patch import Original, patch

_UTILITIES = "vllm.model_executor.models.utils"


@patch(f"{_UTILITIES}:AutoWeightsLoader._load_module")
def load_own_layers(
    original: Callable[..., Iterable[str]],
    loader: object,
    base_prefix: str,
    module: nn.Module,
    weights: Iterable[tuple[str, Tensor]],
) -> Iterable[str]:
    from vllm.model_executor.models.utils import PPMissingLayer

    elsewhere = tuple(
        f"{name}.{index}."
        for name, stack in module.named_children()
        if isinstance(stack, nn.ModuleList)
        for index, layer in enumerate(stack)
        if isinstance(layer, PPMissingLayer)
    )
    own_weights = ((name, weight) for name, weight in weights if not name.startswith(elsewhere))
    return original(loader, base_prefix, module, own_weights)


@patch(f"{_UTILITIES}:PPMissingLayer.forward")
def pass_both_states_on(original: Original, placeholder: nn.Module, *args: object, **kwargs: object) -> object:
    if {"hidden_states", "residual"} <= kwargs.keys():
        return kwargs["hidden_states"], kwargs["residual"]
    return original(placeholder, *args, **kwargs)
