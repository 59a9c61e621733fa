import re

import pytest

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import only_start, open_llm
from tests.support.processes import Child
from tests.support.quantized import rewritten

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "dropped", "named"),
    [
        ("qwen3", r"layers\.1\.self_attn\.k_proj", "layers.1.self_attn.qkv_proj.weight"),
        pytest.param("qwen3", r"layers\.0\.mlp\.down_proj", "layers.0.mlp.down_proj.weight", marks=slow),
        pytest.param("llama", "embed_tokens", "embed_tokens.weight", marks=slow),
        pytest.param("mixtral", r"layers\.1\..*experts\.2\.w3", "w13_weight", marks=slow),
    ],
)
def test_a_checkpoint_without_one_matrix_is_refused(model, dropped, named):
    def drop(tensors):
        (name,) = (name for name in tensors if re.search(dropped, name))
        del tensors[name]

    with Child(DEVICES[-1], only_start, open_llm, rewritten(tiny(model)[0], drop), enforce_eager=True) as child:
        child.assert_refused(named)
        assert "lacks all or part of" in child.log
