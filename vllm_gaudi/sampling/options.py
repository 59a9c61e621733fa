"""Each row's scalar sampling options, as one float32 table that is uploaded only after it has changed."""

import enum
import hashlib
import random

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.step.types import MAX_LOGPROB_TOKEN_IDS, Request


class Column(enum.IntEnum):
    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    MIN_P = 3
    PRESENCE = 4
    FREQUENCY = 5
    REPETITION = 6
    CONSTRAINED = 7
    MIN_LENGTH = 8  # stop tokens are held back while the request is shorter
    KNOWN = 9  # tokens at admission; each later one is counted on the device
    KEY = 10  # four 16-bit words, since float32 holds no larger integer than 2**24 exactly
    LOGPROB_IDS = 14


def column(options: Tensor, which: Column) -> Tensor:
    """[rows, 1]"""
    return options[:, int(which), None]


def noise_keys(options: Tensor) -> Tensor:
    """int32 [rows, 2]"""
    words = options[:, int(Column.KEY) : int(Column.LOGPROB_IDS)].to(torch.int32)
    return words[:, :2] * 65536 + words[:, 2:]


class OptionTable:
    def __init__(self, rows: int, vocabulary: int, seed: int, device: Device) -> None:
        self.vocabulary, self.device = vocabulary, device
        # All ranks admit the same requests in the same order, so they draw the same seeds for unseeded ones.
        self._seeds = random.Random(seed)
        self._host = np.zeros((rows + 1, Column.LOGPROB_IDS + MAX_LOGPROB_TOKEN_IDS), np.float32)
        self._uploaded: Tensor | None = None
        for row in range(rows + 1):  # the last is the spare row, for padding
            self.set(row, Request("", np.zeros(0), 0))

    def set(self, row: int, request: Request) -> None:
        options, values = request.options, self._host[row]
        values[: Column.KEY] = (
            options.temperature,
            min(options.top_k, self.vocabulary) if options.top_k > 0 else self.vocabulary,
            options.top_p,
            options.min_p,
            options.presence_penalty,
            options.frequency_penalty,
            min(max(options.repetition_penalty, 1e-30), 1e30),  # neither 0 nor inf in float32
            options.constrained,
            request.prompt_length + options.min_tokens,
            len(request.tokens),
        )
        if options.temperature > 0:
            seed = self._seeds.getrandbits(128) if options.seed is None else options.seed
            key = hashlib.blake2b(str(seed).encode(), digest_size=8).digest()
            values[Column.KEY : Column.LOGPROB_IDS] = np.frombuffer(key, "<i2")
        values[Column.LOGPROB_IDS :][: len(options.logprob_token_ids)] = options.logprob_token_ids
        self._uploaded = None

    def on_device(self) -> Tensor:
        if self._uploaded is None:
            self._uploaded = self.device.upload(self._host.copy())
        return self._uploaded
