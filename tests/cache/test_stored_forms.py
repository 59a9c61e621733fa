"""An FP8 cache and a latent one, through every kernel, against plain attention on what they should hold."""

from dataclasses import replace

import pytest
import torch

from tests.support.toy import LIMITS, VOCABULARY, Layer, Toy, forward_logits, plan, request, toy_runner
from vllm_gaudi.cache.fp8_scales import Fp8Scales
from vllm_gaudi.cache.layer import LayerAttention

LENGTH = 2400
SCALES = torch.tensor([[2**-8, 2**-6], [2**-7, 2**-9]])  # for keys and values, by head. Many entries saturate.


class Latent(Layer):
    def project(self, x):
        query, key, _ = super().project(x)
        return query, key, key


def toy(device, latent, fp8):
    """The model for the runner, and the reference."""
    model, reference = (Toy(depth=1, layer=Latent if latent else Layer, length=LENGTH) for _ in range(2))
    scales = SCALES[[0, 0]] if latent else SCALES
    spec = replace(model.layers[0].paged.spec, latent=latent, fp8=fp8)
    on_device = Fp8Scales.for_device(*scales, device.fp8_limit, device.type) if fp8 else None
    model.layers[0].paged = LayerAttention(spec, on_device)
    project = reference.layers[0].project

    def project_and_round(x):
        query, *stored = project(x)
        pairs = zip(stored, scales[..., None], strict=True)
        return query, *((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale for x, scale in pairs)

    if fp8:
        reference.layers[0].project = project_and_round
    return model, reference


@pytest.mark.parametrize(("latent", "fp8"), [(True, False), (False, True), (True, True)])
def test_every_kernel(device, latent, fp8):
    model, reference = toy(device, latent, fp8)
    runner = toy_runner(device, model=model, limits=replace(LIMITS, max_tokens=LENGTH, max_length=LENGTH), blocks=152)
    tokens = torch.randint(VOCABULARY, (LENGTH,), generator=torch.Generator().manual_seed(0)).tolist()
    admitted = [request("long", tokens), request("short", tokens[:9])]
    steps = [
        plan(admitted, {"long": list(range(1, 151)), "short": [151]}, short=(0, 5), long=(0, 40)),
        plan(short=(5, 1), long=(40, LENGTH - 41)),
        plan(short=(6, 1), long=(LENGTH - 1, 1)),
    ]
    kinds = set()
    plan_attention = runner.cache.plan

    def watched(batch):
        planned = plan_attention(batch)
        kinds.update(call.type.name for calls in getattr(planned[0], "attention_calls", ()) for call in calls)
        return planned

    runner.cache.plan = watched
    actual = torch.cat([forward_logits(runner, model, step) for step in steps])
    places = [*range(5), *range(40), 5, *range(40, LENGTH - 1), 6, LENGTH - 1]
    errors = (actual - reference.plain_logits(tokens)[places]).abs().amax(-1)
    assert errors.quantile(0.99) < 1e-3  # a number on the edge between two codes may go either way
    assert errors.max() < (0.15 if fp8 and device.kernels.fp8_attention else 0.05 if fp8 else 1e-3)
    if device.kernels.sdpa_slices:
        assert kinds == {"decode group", "prefill tile", "prefill diagonal", "prefill slice"}
    assert len(runner.cache.layers[0].cache.tensors()) == (1 if latent else 2)
