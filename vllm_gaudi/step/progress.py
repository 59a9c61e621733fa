"""Defines what only the device knows of a request's progress."""

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.layout import TOKENS, Tokens


class LastTokens:
    """Holds each row's last sampled token. The sampler is the only writer, and all methods are traced.

    A new request never reads the token of its row's former one: the prepare stage asserts that it has sampled first.
    """

    def __init__(self, buckets: Buckets, device: Device) -> None:
        self.table = device.upload(np.zeros(buckets.spare_row + 1, np.int32))

    def write(self, rows: Tensor, tokens: Tensor) -> None:
        self.table.index_copy_(0, rows.long(), tokens)

    def read(self, rows: Tensor) -> Tensor:
        return self.table.index_select(0, rows)

    def resolve(self, buffer: Tensor, records: Tensor) -> Tokens:
        """Reads the flat batch, with each negative id, ~row, replaced by that row's last token."""
        ids, positions, slot_mapping = TOKENS.read(buffer, records)
        rows = (~ids).clamp(min=0)
        return Tokens(torch.where(ids < 0, self.read(rows), ids), positions, slot_mapping)
