"""Drives the sample and callback stages alone, on logits that the test supplies."""

import numpy as np
import torch

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.runner.callback import callback
from vllm_gaudi.sampling.sampler import Sample, SamplerConfig
from vllm_gaudi.step.layout import Shape
from vllm_gaudi.step.types import Batch, Hidden


class Bench:
    def __init__(self, device, vocabulary, requests, **config):
        self.device, self.requests, self.steps = device, requests, 0
        feed = device.upload(np.zeros(len(requests) + 1, np.int32))
        config = SamplerConfig(vocabulary, **{"top_logprobs": vocabulary, **config})
        self.sample = Sample(lambda states: states, config, Compiler(device, enabled=False), feed)

    def launch(self, logits, grammar=None):
        """Each call is the requests' next position. One row of padding follows them."""
        count = len(self.requests)
        records = [(row, row, len(request.tokens) - 1 + self.steps) for row, request in enumerate(self.requests)]
        batch = Batch(
            shape=Shape(count, count + 1),
            board=self.device.upload(np.array([*records, (0, count, 0)], np.int32)),
            real_tokens=count,
            sampling=self.requests,
            sampling_rows=np.arange(count),
            waiting=(),
            needs=int(np.bitwise_or.reduce([request.options.needs for request in self.requests])),
            admitted=() if self.steps else list(enumerate(self.requests)),
            prompt_spans=(),
        )
        self.steps += 1
        return self.sample(Hidden(batch, torch.from_numpy(np.array(logits)).float().to(self.device.type)), grammar)

    def step(self, logits, grammar=None):
        return callback(self.launch(logits, grammar))()

    def tokens(self, logits, grammar=None):
        return [token for (token,) in self.step(logits, grammar).tokens]
