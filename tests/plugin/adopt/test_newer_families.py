"""The families that vLLM 0.36.0 has and 0.26.0 lacks, against transformers."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.devices import DEVICES, needs_0_36
from tests.support.families import NEWER, flags_of
from tests.support.models import BASE, has_residual, tiny
from tests.support.offline import (
    EAGER,
    answer_under_pressure,
    assert_answers,
    assert_rounds_like_transformers,
    only_start,
    open_llm,
)
from tests.support.processes import Child, isolated
from tests.support.quantized import rewritten

pytestmark = [needs_0_36, pytest.mark.slow]
TEXT_ALONE = {"language_model_only": True, "skip_tokenizer_init": True}


@pytest.mark.parametrize("name", NEWER)
def test_it_matches_transformers(name):
    folder, judge = tiny(name)
    session = isolated(DEVICES[-1], answer_under_pressure, folder, **flags_of(name))
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=has_residual(name))


@pytest.mark.parametrize("name", NEWER)
def test_in_bfloat16_it_is_as_near_to_float32_as_transformers_is(name):
    folder, judge = tiny(name)
    session = isolated(DEVICES[-1], answer_under_pressure, folder, dtype="bfloat16", **flags_of(name), **EAGER)
    assert_rounds_like_transformers(judge, "bfloat16", session.answers)


def as_k2_horizon(folder, **changes):
    """transformers lacks K2 Horizon. With a norm for each head, it computes what Qwen3-MoE does."""

    def repeat_for_each_head(tensors):
        for name, heads in (("q_norm", BASE["num_attention_heads"]), ("k_norm", BASE["num_key_value_heads"])):
            tensors |= {key: each.repeat(heads) for key, each in tensors.items() if name in key}

    config = {
        "architectures": ["K2HorizonForCausalLM"],
        "head_dim": 32,
        "rope_head_dim": 32,
        "query_key_norm": True,
        "layernorm_num_groups": 1,
        "attention_gate_func": None,
        "moe_gate_bias": False,
        "num_shared_experts": 0,
        "router_score_func": "softmax",
        "router_scaling_factor": 1.0,
        "mova_num_experts": 0,
        "mova_num_experts_per_tok": 1,
    }
    return rewritten(folder, repeat_for_each_head, **config | changes)


def test_k2_horizon_matches_its_twin():
    folder, judge = tiny("qwen3_moe")
    session = isolated(DEVICES[-1], answer_under_pressure, as_k2_horizon(folder))
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=True)


def test_experts_for_the_values_of_attention_are_refused():
    folder = as_k2_horizon(tiny("qwen3_moe")[0], mova_num_experts=2)
    with Child(DEVICES[-1], only_start, open_llm, folder, **EAGER) as child:
        child.assert_refused("K2HorizonMoVAAttention layers")


def as_molmo3(folder):
    """transformers lacks Molmo 3. Its text model is Qwen3, under other names."""

    def rename(tensors):
        old = dict(tensors)
        tensors.clear()
        base, added = old["model.embed_tokens.weight"].split([256, 32])
        own = {"wte.embedding": base, "wte.new_embedding": added, "ln_f.weight": old["model.norm.weight"]}
        parts = {
            "att_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "attn_out": ("self_attn.o_proj",),
            "q_norm": ("self_attn.q_norm",),
            "k_norm": ("self_attn.k_norm",),
            "ff_proj": ("mlp.up_proj", "mlp.gate_proj"),
            "ff_out": ("mlp.down_proj",),
            "attn_norm": ("input_layernorm",),
            "ff_norm": ("post_attention_layernorm",),
        }
        for layer in range(BASE["num_hidden_layers"]):
            for name, sources in parts.items():
                joined = torch.cat([old[f"model.layers.{layer}.{source}.weight"] for source in sources])
                own[f"blocks.{layer}.{name}.weight"] = joined
        tensors |= {f"model.transformer.{name}": each for name, each in own.items()}
        tensors["lm_head.weight"] = old["lm_head.weight"]

    file = Path(rewritten(folder, rename), "config.json")
    text = json.loads(file.read_text()) | {"model_type": "molmo3_text", "architectures": None}
    config = {"model_type": "molmo3", "architectures": ["Molmo3ForConditionalGeneration"], "text_config": text}
    file.write_text(json.dumps(config))
    return str(file.parent)


def test_the_text_of_molmo3_matches_its_twin():
    folder, judge = tiny("qwen3")
    session = isolated(DEVICES[-1], answer_under_pressure, as_molmo3(folder), **TEXT_ALONE)
    assert_answers(judge, session.answers)
    session.assert_served_compiled(wrapped=True)


_EXPERTS = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 64,
    "indexer_compress_ratio": 4,
}
_QWEN4 = {**BASE, **_EXPERTS, **_INDEXER, "num_hidden_layers": 4, "head_dim": 32, "output_gate_type": "silu"}
_BAILING = {**BASE, **_EXPERTS, "num_key_value_heads": 4, "layer_group_size": 2, "num_shared_experts": 1}


@pytest.mark.parametrize(
    ("kind", "architecture", "config", "message"),
    [
        ("bailing_hybrid", "BailingMoeV3ForCausalLM", _BAILING, "BailingMoeV3KimiDeltaAttention layers"),
        (
            "qwen4_exp",
            "Qwen4MoeForConditionalGeneration",
            {"text_config": _QWEN4},
            "vllm_gaudi does not support",
        ),
    ],
    ids=["bailing", "qwen4"],
)
def test_the_others_are_refused_by_name(tmp_path, kind, architecture, config, message):
    from transformers import AutoConfig

    AutoConfig.for_model(kind, architectures=[architecture], **config).save_pretrained(tmp_path)
    with Child(DEVICES[-1], only_start, open_llm, str(tmp_path), dtype="bfloat16", **TEXT_ALONE, **EAGER) as child:
        child.assert_refused(message)
