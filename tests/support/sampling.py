"""Drives the sampler and the callback stage alone, on logits that the test supplies."""

import numpy as np
import torch

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.runner.callback import callback
from vllm_gaudi.sampling.config import SamplerConfig
from vllm_gaudi.sampling.sampler import PlainSampler, logits_of
from vllm_gaudi.step.buckets import Buckets, Limits
from vllm_gaudi.step.layout import SAMPLES, Layout, Samples
from vllm_gaudi.step.progress import LastTokens
from vllm_gaudi.step.shapes import DecodeShape
from vllm_gaudi.step.types import Batch, Hidden


class Bench:
    """Request i has row i. One row of padding follows them."""

    def __init__(self, device, vocabulary, requests, **config):
        self.device = device
        self.requests = requests
        self.steps = 0
        self.buckets = Buckets(
            Limits(max_tokens=2, max_rows=len(requests) + 1, max_length=2, block_size=2, gather_blocks=2)
        )
        config = SamplerConfig(vocabulary, **{"max_logprobs": vocabulary, **config})
        last_tokens = LastTokens(self.buckets, device)
        compiler = Compiler(device, enabled=False)
        self.sample = PlainSampler(logits_of(lambda states: states), last_tokens, self.buckets, config, compiler)
        for part in self.sample.parts:
            for row, request in enumerate(requests):
                part.admit(row, request)

    def launch(self, logits, grammar=None):
        """Each call is the requests' next position."""
        rows = np.arange(len(self.requests))
        positions = [len(request.token_ids) - 1 + self.steps for request in self.requests]
        shape = DecodeShape(len(rows), self.buckets.rows[-1])
        records = Layout(self.buckets, []).pack(shape, {SAMPLES: Samples(rows, rows, positions)}, ())
        batch = Batch(shape, self.device.upload(records), [], len(rows), self.requests, rows, (), ())
        self.steps += 1
        return self.sample(Hidden(batch, torch.from_numpy(np.array(logits)).float().to(self.device.type)), grammar)

    def step(self, logits, grammar=None):
        return callback(self.launch(logits, grammar))()

    def tokens(self, logits, grammar=None):
        return [token for (token,) in self.step(logits, grammar).token_ids]
