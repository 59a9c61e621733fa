"""Defines the logprob report: one float32 row per position, so that one copy brings everything to the host.

    token, its value, its rank | ids of the best tokens | their values | values of the request's own ids

Ids and ranks stay below 2**24, where float32 is exact.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Download
from vllm_gaudi.ops.sampling import batched_count_greater_than
from vllm_gaudi.step.types import Logprobs


class Report(NamedTuple):
    """Holds a report on its way to the host."""

    download: Download
    length: int  # its rows without padding
    best: int  # how many of the best tokens each row lists
    first: int = 0  # of its rows, where a download holds those of several prompts


def write_report(logits: Tensor, tokens: Tensor, best: int, normalize: bool, own_ids: Tensor | None = None) -> Tensor:
    scores = logits.log_softmax(-1) if normalize else logits
    scores = torch.where(scores.isnan(), -torch.inf, scores)  # NaN has no JSON form
    tokens = tokens.long()[:, None]
    value = scores.gather(1, tokens)
    rank = batched_count_greater_than(scores, value)[:, None]
    best_values, best_ids = scores.topk(best)
    own_values = () if own_ids is None else (scores.gather(1, own_ids),)
    return torch.cat((tokens.float(), value, rank.float(), best_ids.float(), best_values, *own_values), dim=1)


def read_report(report: Report, wanted: int, own_ids: Sequence[Sequence[int]] = ()) -> Logprobs:
    """Waits, and gives the actual token and the `wanted` best. A row with `own_ids` gets those instead of the best."""
    rows = report.download.wait()[report.first :][: report.length]
    actual, best_ids, best_values, own_values = np.split(rows, (3, 3 + report.best, 3 + 2 * report.best), axis=1)
    logprobs = blank_logprobs(report.length, max([wanted, *map(len, own_ids)]))
    logprobs.token_ids[:, 0] = actual[:, 0]
    logprobs.values[:, 0] = actual[:, 1]
    logprobs.ranks[:] = actual[:, 2]
    logprobs.token_ids[:, 1 : 1 + wanted] = best_ids[:, :wanted]
    logprobs.values[:, 1 : 1 + wanted] = best_values[:, :wanted]
    for row, ids in enumerate(own_ids):
        logprobs.token_ids[row, 1 : 1 + len(ids)] = ids
        logprobs.values[row, 1 : 1 + len(ids)] = own_values[row, : len(ids)]
    return logprobs


def read_prompt_reports(reports: Sequence[Report], wanted: int) -> Logprobs:
    """A prompt of one token has no report."""
    parts = [blank_logprobs(0, wanted), *(read_report(report, wanted) for report in reports)]
    return Logprobs(*map(np.concatenate, zip(*parts, strict=True)))


def blank_logprobs(positions: int, wanted: int) -> Logprobs:
    return Logprobs(
        token_ids=np.zeros((positions, 1 + wanted), np.int32),
        values=np.full((positions, 1 + wanted), -np.inf, np.float32),
        ranks=np.zeros(positions, np.int32),
    )
