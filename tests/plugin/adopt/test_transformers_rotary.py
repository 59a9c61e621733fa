"""The fused kernel in place of each form of transformers' own rotation."""

import importlib

import pytest
import torch

from tests.support.devices import needs_standin
from tests.support.processes import isolated

pytestmark = needs_standin
FAMILIES = {"llama": "Llama", "cohere": "Cohere", "glm": "Glm", "gpt_neox": "GPTNeoX"}


def errors():
    import habana_frameworks.torch  # noqa: F401
    from transformers import AutoConfig

    from vllm_gaudi.plugin.adopt.transformers_rotary import fuse_rotations

    torch.manual_seed(0)
    found = {}
    for kind, name in FAMILIES.items():
        file = importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
        config = AutoConfig.for_model(kind, hidden_size=64, num_attention_heads=2, head_dim=32)
        layer = getattr(file, f"{name}RotaryEmbedding")(config)
        query, key = torch.randn(2, 1, 2, 5, 32)
        inputs = (query, key, *layer(query, torch.arange(5)[None]))
        expected = torch.cat(file.apply_rotary_pos_emb(*inputs))
        fuse_rotations(layer)
        fused = torch.cat(file.apply_rotary_pos_emb(*(each.to("hpu") for each in inputs)))
        found[kind] = float((fused.cpu() - expected).abs().max())
    return found


@pytest.mark.parametrize("broken", ["", "rotary"])
def test_each_form_is_right_unless_the_kernel_is_broken(broken):
    found = isolated("hpu", errors, env={"STANDIN_BREAK": broken})
    assert {kind: error > 1e-4 for kind, error in found.items()} == dict.fromkeys(FAMILIES, bool(broken))
