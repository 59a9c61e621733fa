"""Brings vLLM's grammar masks to the device, in the order of a step's samples."""

import numpy as np
from torch import Tensor

from vllm_gaudi.device.base import Device
from vllm_gaudi.step.buckets import Buckets, cdiv
from vllm_gaudi.step.types import Batch, GrammarMask


class GrammarBits:
    """Its masks are int8 [picks, vocabulary / 8], with a bit set for each token that the grammar forbids."""

    def __init__(self, buckets: Buckets, vocabulary: int, device: Device) -> None:
        self._device = device
        self._vocabulary = vocabulary
        self._bit_values = device.upload((1 << np.arange(8)).astype(np.int8))
        self._decode_query_len = buckets.limits.decode_query_len
        self._words = cdiv(vocabulary, 32)
        self._without_grammar = {samples: self._upload(self._nothing_forbidden(samples)) for samples in buckets.rows}

    def __call__(self, grammar: GrammarMask | None, batch: Batch) -> Tensor:
        if grammar is None:
            return self._without_grammar[batch.shape.samples]
        forbidden = self._nothing_forbidden(batch.shape.samples)
        places = {request.id: place for place, request in enumerate(batch.sampling)}
        first = 0
        for place in map(places.get, grammar.request_ids):
            count = 1 if place is None or batch.scheduled_drafts is None else 1 + batch.scheduled_drafts[place]
            allowed = grammar.bits[first : first + count, : self._words]
            first += self._decode_query_len if grammar.has_all_drafts else count
            if place is not None:
                whole = np.pad(allowed, ((0, 0), (0, self._words - allowed.shape[1])))
                forbidden[place * self._decode_query_len :][:count] = ~whole
        return self._upload(forbidden)

    def unpack(self, bits: Tensor) -> Tensor:
        """Gives the masks as bool [picks, vocabulary]. It is traced."""
        return (bits[..., None] & self._bit_values).bool().flatten(1)[:, : self._vocabulary]

    def _nothing_forbidden(self, samples: int) -> np.ndarray:
        return np.zeros((samples * self._decode_query_len, self._words), "<i4")

    def _upload(self, words: np.ndarray) -> Tensor:
        return self._device.upload(words.view(np.int8))
