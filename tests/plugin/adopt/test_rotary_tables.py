"""Rotary angles at positions where a card's own sine and cosine fail, against transformers on the CPU."""

from types import SimpleNamespace

import pytest
import torch

from tests.support.devices import needs_standin
from tests.support.models import tiny
from tests.support.offline import EAGER, only_start, open_llm
from tests.support.processes import Child, isolated
from tests.support.quantized import rewritten
from vllm_gaudi.device.card import Card
from vllm_gaudi.errors import StartupError
from vllm_gaudi.plugin.adopt.rotary_tables import tabulate_rotaries

pytestmark = needs_standin
slow = pytest.mark.slow
LENGTH = 210_000
POSITIONS = [0, 5, 196_000, 200_000, LENGTH - 1]
LONG = {"max_model_len": LENGTH, "max_num_seqs": 2, "block_size": 128, "num_gpu_blocks_override": 1700}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": LENGTH // 4}
DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 4096,
    "short_factor": [1.0] * 16,
    "long_factor": [1.0] + [2.0] * 15,
}


def long_model(name, rope):
    changes = {"rope_parameters": rope, "partial_rotary_factor": 1.0} if rope else {}
    return rewritten(tiny(name)[0], max_position_embeddings=LENGTH, **changes)


def cosines_of(worker):
    """[positions, pairs]"""
    positions = torch.tensor(POSITIONS).to("hpu")
    layer = next(layer for name, layer in worker.model.named_modules() if name.endswith("rotary_emb"))
    if getattr(layer, "has_both_tables", False):
        positions = positions + LONGROPE["original_max_position_embeddings"]
    return layer.cos_sin_cache.index_select(0, positions)[:, :16].tolist()


def cosines(folder, **options):
    return open_llm(folder, **LONG, **options).collective_rpc(cosines_of)


@pytest.mark.parametrize(
    ("name", "rope", "options"),
    [
        ("llama", None, {}),
        ("llama", None, {"model_impl": "transformers"}),
        pytest.param("llama", YARN, {}, marks=slow),
        pytest.param("llama", YARN, {"model_impl": "transformers"}, marks=slow),
        pytest.param("llama", DYNAMIC, {"model_impl": "transformers"}, marks=slow),
        pytest.param("phi3", LONGROPE, {}, marks=slow),
        pytest.param("llama", None, {"tensor_parallel_size": 2}, marks=slow),
    ],
)
def test_every_rank_has_the_angles_of_transformers(name, rope, options):
    from transformers import AutoModel

    folder = long_model(name, rope)
    expected = AutoModel.from_pretrained(folder).rotary_emb(torch.zeros(0), torch.tensor([POSITIONS]))[0][0, :, :16]
    env = {**EAGER["env"], "STANDIN_MEMORY_GIB": "1"}
    first, *others = isolated("hpu", cosines, folder, env=env, enforce_eager=True, **options)
    torch.testing.assert_close(torch.tensor(first), expected, atol=0.02, rtol=0)  # an angle is rounded by up to 0.016
    assert others == [first] * (options.get("tensor_parallel_size", 1) - 1)


def test_angles_that_only_the_card_could_compute_are_refused():
    from transformers import LlamaConfig
    from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

    class Unscaled(LlamaRotaryEmbedding):
        def __init__(self, config, scaled):
            super().__init__(config)

    config = LlamaConfig()
    model = torch.nn.Sequential(Unscaled(config, scaled=False))
    with pytest.raises(StartupError, match="only up to 131072 positions"):
        tabulate_rotaries(model, config, SimpleNamespace(max_model_len=LENGTH), Card)


@slow
def test_angles_that_a_long_neighbour_would_change_are_refused(device_type):
    folder = rewritten(tiny("llama")[0], max_position_embeddings=64, rope_parameters=DYNAMIC)
    with Child(device_type, only_start, open_llm, folder, model_impl="transformers", max_model_len=128) as child:
        child.assert_refused("rescales its angles past 64 positions")
