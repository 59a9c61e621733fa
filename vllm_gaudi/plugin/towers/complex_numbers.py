"""Refuses a tower that computes with complex numbers, which a card does not have."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from vllm_gaudi.errors import unsupported
from vllm_gaudi.plugin.platform.images import COMPLEX_TOWER

_MAKERS = (torch.complex, torch.polar, torch.view_as_complex)


class RefusingComplexNumbers(TorchFunctionMode):
    """A tower may make its table only as it first runs. So each call is looked at, before the card gets it."""

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if function in _MAKERS or any(isinstance(each, Tensor) and each.is_complex() for each in args):
            raise unsupported(COMPLEX_TOWER)
        return function(*args, **(kwargs or {}))
