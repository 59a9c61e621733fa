import re

import pytest
from torch import nn

from tests.support.devices import DEVICES, needs_standin
from tests.support.models import tiny
from tests.support.offline import EAGER, only_start, open_llm, worker_of
from tests.support.processes import Child, isolated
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


def biases_of(folder, ending, **options):
    model = worker_of(open_llm(folder, **options)).model
    return [each.cpu().tolist() for name, each in model.named_parameters() if name.endswith(ending)]


@slow
@needs_standin  # whose fresh memory is NaN
@pytest.mark.parametrize(
    ("model", "ending", "options"),
    [("qwen2", "_proj.bias", {"quantization": "fp8", "dtype": "bfloat16"}), ("deepseek_v3", "correction_bias", {})],
)
def test_a_missing_bias_is_zeros(model, ending, options):
    def drop(tensors):
        for name in [name for name in tensors if name.endswith(ending)]:
            del tensors[name]

    biases = isolated("hpu", biases_of, rewritten(tiny(model)[0], drop), ending, **options, **EAGER)
    assert {value for bias in biases for value in bias} == {0}


def test_only_a_classifier_needs_berts_pooler():
    from transformers import BertConfig, BertModel

    from vllm_gaudi.plugin.worker.unused_weights import unused_layers

    model = nn.Module()
    model.model = BertModel(BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=10))
    assert model.model.pooler.dense in unused_layers(model)
    model.classifier = nn.Linear(12, 1)
    assert not unused_layers(model)
