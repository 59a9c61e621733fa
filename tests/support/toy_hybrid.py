"""The toy decoder with state layers, sinks, a shared cache and several cache groups."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import nn

from tests.support.toy import HEADS, LIMITS, RULE, WIDTH, Layer, Toy, plain_attention
from vllm_gaudi.cache.layer import LayerAttention
from vllm_gaudi.cache.pool import CacheGroup
from vllm_gaudi.cache.state.layer import LayerState
from vllm_gaudi.cache.state.spec import StateSpec
from vllm_gaudi.ops.recurrence import DeltaNet, Mamba2

WINDOW = 20
GROUP_WINDOWS = (WINDOW, None, WINDOW)
_SIZES = (4, 2, 4, 8)  # heads, key heads, key size, value size
_CHANNELS = 2 * 2 * 4 + 4 * 8
STATE_KINDS = {  # the recurrence, channels, gates, and weights for each head
    "mamba2": (Mamba2(*_SIZES), _CHANNELS, 4, 3),
    "delta net": (DeltaNet(*_SIZES), _CHANNELS, 8, 2),
    "convolution": (None, WIDTH, 0, 0),
}


class StateLayer(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.recurrence, self.channels, self.gates, count = STATE_KINDS[kind]
        self.norm = nn.LayerNorm(WIDTH)
        self.inward = nn.Linear(WIDTH, self.channels + self.gates)
        self.out = nn.Linear(WIDTH, WIDTH)
        by_head = [-torch.rand(4) / 10, torch.randn(4), torch.randn(4)][:count]
        self.weights = [torch.randn(4, self.channels) / 2, torch.randn(self.channels) / 4, *by_head]

    def place(self, device, dtype):
        spec = StateSpec(self.channels, 4, dtype, (dtype, torch.float32), self.gates, self.recurrence)
        if self.recurrence is None:
            spec = replace(spec, state_dtypes=(dtype,))
        self.recurrent = LayerState(spec, [weight.to(device) for weight in self.weights])

    def forward(self, positions, hidden_states, residual):
        residual = hidden_states if residual is None else hidden_states + residual
        return self.out(self.recurrent(self.project(residual))), residual

    def project(self, x):
        return self.inward(self.norm(x))

    def plain(self, x):
        """A loop over the tokens. The terms are the product's own; tests/plugin holds those to transformers."""
        inputs, gates = self.project(x).split((self.channels, self.gates), dim=1)
        taps, bias, *by_head = self.weights
        convolved = F.conv1d(F.pad(inputs.T, (3, 0)), taps.T[:, None], bias, groups=self.channels).T
        if self.recurrence is None:
            return self.out(convolved)
        terms = self.recurrence.terms(F.silu(convolved), gates, *by_head)
        state = torch.zeros(4, 4, 8)
        outputs = []
        for token, (query, key, value, log_decay) in enumerate(zip(*terms[:4], strict=True)):
            state = state * log_decay.exp()[:, None, None]
            if terms.strength is not None:
                value = (value - torch.einsum("hk,hkv->hv", key, state)) * terms.strength[token, :, None]
            state = state + torch.einsum("hk,hv->hkv", key, value)
            outputs.append(torch.einsum("hk,hkv->hv", query, state))
        return self.out((torch.stack(outputs) + (0 if terms.bypass is None else terms.bypass)).flatten(1))


class SinkLayer(Layer):
    def __init__(self, rule, reads=None):
        """It `reads` the keys and values of an earlier layer, or else its own."""
        super().__init__(rule)
        self.sinks = 1 + 2 * torch.randn(HEADS)
        self.owner = [reads or self]  # in a list, or it would become a submodule

    def place(self, device, dtype):
        (owner,) = self.owner
        spec = replace(self.paged.spec, sinks=True, dtype=dtype)
        self.paged = LayerAttention(spec, sinks=self.sinks.to(device), source=None if owner is self else owner.paged)

    def plain(self, x):
        query, *self.keys_and_values = self.project(x)
        attended = plain_attention(query, *self.owner[0].keys_and_values, self.paged.spec.rule, sinks=self.sinks)
        return 2 * self.out(attended.flatten(1))


class Hybrid(Toy):
    def __init__(self, kinds=tuple(STATE_KINDS), length=LIMITS.max_length):
        super().__init__(depth=0, length=length)
        attention = [SinkLayer(replace(RULE, window=window)) for window in GROUP_WINDOWS]
        self.layers.extend([*map(StateLayer, kinds), *attention, SinkLayer(RULE, reads=attention[1])])
        self.requires_grad_(False)

    def runner_parts(self, device, dtype=torch.float32):
        """What `toy_runner` needs to serve it."""
        for layer in self.layers:
            layer.place(device.type, dtype)
        return {"model": self.to(dtype), "groups": [CacheGroup([layer.paged]) for layer in self.layers[-4:-1]]}
