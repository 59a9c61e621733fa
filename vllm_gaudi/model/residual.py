"""Defines the zero-residual wrapper.

Decoder stacks hand `residual=None` to their first layer and a tensor to the rest, so every layer shape would compile
twice. Where starting from zeros gives the same result, this makes the first layer look like the others.
"""

import inspect
from collections.abc import Callable

import torch
from torch import Tensor, nn

from vllm_gaudi.log import logger
from vllm_gaudi.step.context import current_step


def fresh_zeros_like(hidden: Tensor) -> Tensor:
    """Layers write to their residual, so zeros are used once. The step brings the first, which saves a launch."""
    unused = current_step().unused_zeros
    if unused and unused[0].shape == hidden.shape and unused[0].dtype == hidden.dtype:
        return unused.pop()
    return torch.zeros_like(hidden)


class ZeroResidual:
    """Stands in front of a layer's (compiled) `forward` and replaces a None residual. It touches nothing else."""

    def __init__(self, layer: nn.Module, zeros_like: Callable[[Tensor], Tensor] = fresh_zeros_like) -> None:
        self.layer = layer
        self.inner = layer.forward
        self.zeros_like = zeros_like
        names = _parameters(layer)
        self.hidden_at = names.index("hidden_states")
        self.residual_at = names.index("residual")

    @staticmethod
    def fits(layer: nn.Module) -> bool:
        return {"hidden_states", "residual"} <= set(_parameters(layer))

    def __call__(self, *args: Tensor | None, **kwargs: Tensor | None) -> object:
        hidden = args[self.hidden_at] if self.hidden_at < len(args) else kwargs["hidden_states"]
        assert hidden is not None
        if self.residual_at >= len(args):
            if kwargs.get("residual") is None:
                kwargs["residual"] = self.zeros_like(hidden)
        elif args[self.residual_at] is None:
            args = (*args[: self.residual_at], self.zeros_like(hidden), *args[self.residual_at + 1 :])
        return self.inner(*args, **kwargs)


def _parameters(layer: nn.Module) -> list[str]:
    return list(inspect.signature(type(layer).forward).parameters)[1:]


def install_zero_residual(
    first_layers: list[nn.Module],
    probe: Callable[[], Tensor],
    all_ranks: Callable[[bool], bool] = bool,
) -> int:
    """Wraps each stack's first layer where that leaves `probe`'s result finite and bit-equal. Returns how many."""
    wrappers = [ZeroResidual(layer) for layer in first_layers if ZeroResidual.fits(layer)]
    if not wrappers:
        return 0
    expected = probe()
    kept = 0
    for wrapper in wrappers:
        wrapper.layer.forward = wrapper
        objection = _objection(probe, expected)
        name = type(wrapper.layer).__name__
        if all_ranks(objection is None):
            kept += 1
            logger.info("%s starts from a zero residual, so the first layer shares the others' graphs.", name)
        else:
            wrapper.layer.forward = wrapper.inner
            logger.info("%s keeps residual=None, since with zeros %s.", name, objection or "another rank differs")
    return kept


def _objection(probe: Callable[[], Tensor], expected: Tensor) -> str | None:
    try:
        result = probe()
    except Exception as error:
        return f"it raises {type(error).__name__}"
    if not result.isfinite().all():
        return "the result is not finite"
    return None if torch.equal(result, expected) else "the result differs"
