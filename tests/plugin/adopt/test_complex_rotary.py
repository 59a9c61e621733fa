"""Each kind of rotation by complex numbers, adopted, against vLLM's own on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.devices import DEVICES, open_device
from tests.support.processes import isolated

HEAD = 16
GRID = (3, 5)


def lazy_table():
    from vllm.model_executor.models import pixtral

    tower = object.__new__(pixtral.VisionTransformer)
    torch.nn.Module.__init__(tower)
    sizes = {"image_size": 64, "patch_size": 4, "hidden_size": 2 * HEAD, "num_attention_heads": 2}
    tower.args = SimpleNamespace(**sizes, rope_theta=1e4)
    tower._freqs_cis = None
    tower.weight = torch.nn.Parameter(torch.zeros(1))

    def rotate(query, key):
        table = tower.to(query.device).freqs_cis[: GRID[0], : GRID[1]].flatten(0, 1)
        return [each[0] for each in pixtral.apply_rotary_emb_vit(query[None], key[None], freqs_cis=table)]

    return tower, rotate


def grid():
    from vllm.model_executor.models import moonvit

    layer = moonvit.Rope2DPosEmb(HEAD, 8, 8, device="cpu")
    return layer, lambda query, key: moonvit.apply_rope(query, key, layer.get_freqs_cis_by_seqlens_list([GRID]))


def repeated_grid():
    from vllm.model_executor.models import kimi_k25_vit

    layer = kimi_k25_vit.Rope2DPosEmbRepeated(HEAD, 8, 8)

    def rotate(query, key):
        turns = layer.get_freqs_cis([[1, *GRID]], query.device)
        return turns.real, turns.imag

    return layer, rotate


def assert_rotates_alike(kind, device_type):
    from vllm_gaudi.plugin.adopt.adopters import adopt_model

    query, key = torch.randn(2, GRID[0] * GRID[1], 2, HEAD)
    expected = kind()[1](query, key)
    layer, rotate = kind()
    adopt_model(layer, (), open_device(device_type))
    found = rotate(query.to(device_type), key.to(device_type))
    torch.testing.assert_close([each.cpu() for each in found], list(expected))


@pytest.mark.parametrize("kind", [lazy_table, grid, repeated_grid])
def test_the_same_rotation_without_complex_numbers(kind):
    isolated(DEVICES[-1], assert_rotates_alike, kind, DEVICES[-1])
