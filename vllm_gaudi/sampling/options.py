"""Defines each row's scalar sampling options, as one float32 table that is uploaded only after it has changed."""

import enum
import functools
import hashlib
import operator
import random

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.ops.sampling import draw
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.options import MAX_LOGPROB_TOKEN_IDS, Needs
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Request

MOST_REPETITION = 1e18  # and its inverse the least, so that no penalised logit overflows

_NO_REQUEST = Request("", np.zeros(0), 0)


class Column(enum.IntEnum):
    TEMPERATURE = 0  # 1 for a greedy request
    DRAWS = 1
    TOP_K = 2
    TOP_P = 3
    MIN_P = 4
    PRESENCE = 5
    FREQUENCY = 6
    REPETITION = 7
    CONSTRAINED = 8
    MIN_LENGTH = 9  # stop tokens are held back while the request is shorter
    ADMITTED_LENGTH = 10  # each later token is counted on the device
    KEY = 11  # four 16-bit words, since float32 holds no larger integer than 2**24 exactly
    LOGPROB_IDS = 15


def column(options: Tensor, which: Column) -> Tensor:
    """Gives one option of each row, as [rows, 1]."""
    return options[:, int(which), None]


def noise_keys(options: Tensor) -> Tensor:
    """Gives each row's key for its noise, as int32 [rows, 2]."""
    words = options[:, int(Column.KEY) : int(Column.LOGPROB_IDS)].to(torch.int32)
    return words[:, :2] * 65536 + words[:, 2:]


def logprob_token_ids(options: Tensor) -> Tensor:
    return options[:, int(Column.LOGPROB_IDS) :].long()


def pick_random(logits: Tensor, options: Tensor, positions: Tensor, best_tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Gives the tokens that follow `positions`, and the logits that they were drawn from.

    Greedy rows keep their best.
    """
    logits = logits / column(options, Column.TEMPERATURE)
    drawn, is_sound = draw(logits, noise_keys(options), positions)
    tokens = torch.where((column(options, Column.DRAWS) > 0) & is_sound, drawn, best_tokens[:, None])
    return tokens.flatten(), logits


class OptionTable(Part):
    def __init__(self, buckets: Buckets, vocabulary: int, seed: int, device: Device) -> None:
        self.vocabulary = vocabulary
        self._device = device
        # All ranks admit the same requests in the same order, so they draw the same seeds for unseeded ones.
        self._seeds = random.Random(seed)
        rows = buckets.spare_row + 1
        self._needs: dict[int, Needs] = {}  # by row, for those that are not plainly greedy
        self._host = np.zeros((rows, Column.LOGPROB_IDS + MAX_LOGPROB_TOKEN_IDS), np.float32)
        self._uploaded: Tensor | None = None
        self.admit(buckets.spare_row, _NO_REQUEST)

    def admit(self, row: int, request: Request) -> None:
        options = request.options
        values = self._host[row]
        values[Column.TEMPERATURE] = options.temperature or 1
        values[Column.DRAWS] = options.temperature > 0
        values[Column.TOP_K] = min(options.top_k or self.vocabulary, self.vocabulary)
        values[Column.TOP_P] = options.top_p
        values[Column.MIN_P] = options.min_p
        values[Column.PRESENCE] = options.presence_penalty
        values[Column.FREQUENCY] = options.frequency_penalty
        values[Column.REPETITION] = min(max(options.repetition_penalty, 1 / MOST_REPETITION), MOST_REPETITION)
        values[Column.CONSTRAINED] = options.constrained
        values[Column.MIN_LENGTH] = request.prompt_length + options.min_tokens
        values[Column.ADMITTED_LENGTH] = len(request.token_ids)
        if options.temperature > 0:
            seed = self._seeds.getrandbits(128) if options.seed is None else options.seed
            key = hashlib.blake2b(str(seed).encode(), digest_size=8).digest()
            values[Column.KEY : Column.LOGPROB_IDS] = np.frombuffer(key, "<i2")
        values[Column.LOGPROB_IDS :][: len(options.logprob_token_ids)] = options.logprob_token_ids
        if needs := options.needs:
            self._needs[row] = needs
        self._uploaded = None

    def release(self, row: int) -> None:
        """The device's copy may keep the row: no step names it before it is admitted again."""
        self._host[row] = 0
        self._needs.pop(row, None)

    def needs(self, rows: np.ndarray) -> Needs:
        """Says what any of the rows needs."""
        if not self._needs:
            return Needs.NOTHING
        distinct = set(map(self._needs.get, rows.tolist()))
        return functools.reduce(operator.or_, filter(None, distinct), Needs.NOTHING)

    def on_device(self) -> Tensor:
        if self._uploaded is None:
            self._uploaded = self._device.upload(self._host.copy())
        return self._uploaded
