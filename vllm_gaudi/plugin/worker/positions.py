"""Refuses a context that is longer than a table in which the model looks positions up.

VLLM_ALLOW_LONG_MAX_MODEL_LEN lets --max-model-len pass what the config states. Some models can go on. In others the
first long request would read past a rotary or learned table: an error on the CPU, and garbage on a card.
"""

from collections.abc import Sequence
from typing import Any

import torch
import vllm.envs
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from vllm_gaudi.errors import StartupError
from vllm_gaudi.runner.runner import Runner
from vllm_gaudi.runner.synthetic import run_last_position

_aten = torch.ops.aten


def require_every_position(runner: Runner) -> None:
    if vllm.envs.VLLM_ALLOW_LONG_MAX_MODEL_LEN:
        with torch.compiler.set_stance("force_eager"), _CheckedLookups(runner.buckets.limits.max_length):
            run_last_position(runner)


class _CheckedLookups(TorchDispatchMode):
    def __init__(self, max_length: int) -> None:
        super().__init__()
        self.max_length = max_length

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Any = (), kwargs: dict[str, object] | None = None
    ) -> object:
        if op is _aten.embedding.default:
            self._check(args[0], 0, args[1])
        elif op is _aten.index_select.default:
            self._check(*args)
        elif op is _aten.index.Tensor:
            for axis, indexes in enumerate(args[1]):
                self._check(args[0], axis, indexes)
        return op(*args, **(kwargs or {}))

    def _check(self, table: Tensor, axis: int, indexes: Tensor | None) -> None:
        if indexes is None or indexes.dtype == torch.bool or not indexes.numel():
            return
        missing = int(indexes.cpu().max()) + 1 - table.shape[axis]
        if missing > 0:
            raise StartupError(
                f"--max-model-len is {self.max_length}, but the model's table of positions ends at "
                f"{self.max_length - missing}. Lower it to that. A rotary table can be made longer with "
                f"""--hf-overrides '{{"max_position_embeddings": {self.max_length}}}'."""
            )
