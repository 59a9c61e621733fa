"""The logprob report: one float32 row per position, so that one copy brings everything to the host.

    token, its value, its rank | ids of the `top` best | their values | values of the request's own ids

Ids and ranks stay below 2**24, where float32 is exact.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.ops.sampling import batched_count_greater_than
from vllm_gaudi.step.types import Logprobs


def write_report(logits: Tensor, tokens: Tensor, top: int, normalize: bool, own_ids: Tensor | None = None) -> Tensor:
    scores = logits.log_softmax(-1) if normalize else logits
    scores = torch.where(scores.isnan(), -torch.inf, scores)  # NaN has no JSON form
    tokens = tokens.long()[:, None]
    value = scores.gather(1, tokens)
    rank = batched_count_greater_than(scores, value)[:, None]
    best, best_ids = scores.topk(top)
    own = () if own_ids is None else (scores.gather(1, own_ids.long()),)
    return torch.cat((tokens.float(), value, rank.float(), best_ids.float(), best, *own), dim=1)


def read_report(report: np.ndarray, top: int, wanted: int, own_ids: Sequence[Sequence[int]] = ()) -> Logprobs:
    """The actual token and the `wanted` best. A row with `own_ids` gets those instead of the best."""
    width = 1 + max(wanted, *map(len, own_ids), 0)
    ids, values = np.zeros((len(report), width), np.int32), np.full((len(report), width), -np.inf, np.float32)
    ids[:, 0], values[:, 0] = report[:, 0], report[:, 1]
    ids[:, 1 : 1 + wanted], values[:, 1 : 1 + wanted] = report[:, 3 : 3 + wanted], report[:, 3 + top :][:, :wanted]
    for row, own in enumerate(own_ids):
        if own:
            ids[row, 1 : 1 + len(own)], values[row, 1 : 1 + len(own)] = own, report[row, 3 + 2 * top :][: len(own)]
    return Logprobs(ids, values, report[:, 2].astype(np.int32))
