"""Defines the op behind which attention, state and experts hide, so that their sizes and a layer's do not multiply."""

import itertools
import weakref
from collections.abc import MutableMapping, Sequence

import torch
from torch import Tensor

from vllm_gaudi.step.context import current_step

_handles = itertools.count()
_live: MutableMapping[int, "Opaque"] = weakref.WeakValueDictionary()

Stored = tuple[Tensor, ...]  # a layer's cache or state
OpExtras = Sequence[Tensor | None]  # whatever else differs between the layers


class Opaque:
    """Serves all layers that are alike. `call` is traced into a layer's graph, and `run` is what the op does."""

    def __init__(self, result_size: tuple[int, ...] | None) -> None:
        self.result_size = result_size  # for each token; None for that of the inputs
        self.handle = next(_handles)
        _live[self.handle] = self

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        return torch.ops.vllm_gaudi.opaque(inputs, stored, list(extras), current_step().token_range, self.handle)

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        raise NotImplementedError


def run_opaque(inputs: Tensor, stored: Sequence[Tensor], extras: OpExtras, tokens: Tensor, handle: int) -> Tensor:
    return _live[handle].run(inputs, tuple(stored), extras)


def _result(inputs: Tensor, stored: Sequence[Tensor], extras: OpExtras, tokens: Tensor, handle: int) -> Tensor:
    return inputs.new_empty(tokens.shape[0], *(_live[handle].result_size or inputs.shape[1:]))


# The namespace must never be `custom_op`, whose ops the bridge keeps inside a graph.
_library = torch.library.Library("vllm_gaudi", "FRAGMENT")
_library.define("opaque(Tensor inputs, Tensor[] stored, Tensor?[] extras, Tensor tokens, int handle) -> Tensor")
_library.impl("opaque", run_opaque, "CompositeExplicitAutograd")
torch.library.register_fake("vllm_gaudi::opaque", _result, lib=_library)
