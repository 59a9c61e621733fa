"""The files of Intel Neural Compressor, in the forms that Intel's scripts and people's editors save."""

import json

import pytest

from vllm_gaudi.config.inc import read_inc_config
from vllm_gaudi.config.inc_measurements import read_measurements
from vllm_gaudi.errors import StartupError


def config_of(tmp_path, encoding="utf-8", **entries):
    (path := tmp_path / "inc.json").write_text(json.dumps({"mode": "QUANTIZE", **entries}, indent=1), encoding)
    return read_inc_config(path)


def write_measurements(prefix, suffix, by_layer, kinds=("attn.impl.k_cache", "attn.impl.v_cache")):
    nodes = {"lm_head": {"inputs": [[[71.5]]], "params": {"weight": [[0.3]]}}}
    for layer, largest in enumerate(by_layer):
        nodes[f"model.layers.{layer}.self_attn.qkv_proj"] = {"inputs": [[[1e9]]]}
        for kind, value in zip(kinds, largest, strict=True):
            nodes[f"model.layers.{layer}.self_attn.{kind}"] = {"inputs": [[[value]]]}
    path = prefix.with_name(f"{prefix.name}_hooks_maxabs{suffix}.json")
    path.write_text(json.dumps({"GlobalRank": None, "Mode": "DynamicRange", "Nodes": nodes}))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_names_are_patterns_types_are_exact_and_the_blocklist_wins(tmp_path, encoding):
    lists = {"whitelist": {"names": ["mlp"], "types": ["RowParallelLinear"]}, "blocklist": {"names": [r"mlp\.gate\b"]}}
    selects = config_of(tmp_path, encoding, **lists, method="HOOKS").selects
    assert selects("layers.0.mlp.gate_up_proj", ["MergedColumnParallelLinear"])
    assert selects("layers.0.self_attn.o_proj", ["RowParallelLinear"])
    assert not selects("layers.0.mlp.gate", ["RowParallelLinear"])
    assert not selects("layers.0.self_attn.qkv_proj", ["QKVParallelLinear"])
    assert config_of(tmp_path, allowlist={"names": [], "types": []}).selects("anything", ["Any"])


@pytest.mark.parametrize(
    ("entries", "uses"),
    [({}, True), ({"scale_method": "unit_scale"}, False), ({"dynamic_quantization": "True"}, False)],
)
def test_only_static_measured_scales_need_measurements(tmp_path, entries, uses):
    assert config_of(tmp_path, **entries).uses_measurements == uses


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"mode": "MEASURE"}', "measuring run, and none is needed"),
        ('{"mode": "SHAPE"}', "Its mode is 'SHAPE'"),
        ("{}", "mode: Field required"),
        ('{"mode": "QUANTIZE",}', "not JSON"),
        ("[" * 100_000, "not JSON"),
        ('{"mode": "QUANTIZE", "blocklist": {"names": ["("]}}', "blocklist.names.0"),
        (None, "cannot be read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_cause(tmp_path, text, message):
    if text:
        (tmp_path / "inc.json").write_text(text)
    with pytest.raises(StartupError, match=f"QUANT_CONFIG=.*{message}"):
        read_inc_config(tmp_path / "inc.json")


def test_a_layers_scale_suits_its_largest_entry_on_any_rank(tmp_path):
    prefix = tmp_path / "out[1]"
    write_measurements(prefix, "_0_2", [(5.625, 0.25), (112, 0.0)])
    write_measurements(prefix, "_1_2", [(1.0, 7.5), (113, 0.0)])
    write_measurements(prefix, "_MAXABS_HW_0_1", [(1e6, 1e6)] * 2)
    assert read_measurements(str(prefix), 2).scales == {0: (1 / 16, 1 / 8)}


def test_a_latent_has_one_scale(tmp_path):
    write_measurements(tmp_path / "out", "_0_1", [(112,), (113,)], ["mla_attn.mla_attn.impl.latent_cache_k"])
    assert read_measurements(str(tmp_path / "out"), 2).scales == {0: (1, 1), 1: (2, 2)}


@pytest.mark.parametrize(
    ("suffix", "by_layer", "cause"),
    [
        ("_0_2", [(1, 1)] * 2, "no whole set"),
        ("_0_1", [(1, 1)] * 5, "of a model with 5 layers"),
        ("_0_1", [(float("nan"), 1)] * 2, "cannot be read"),
        ("_0_1", [("large", 1)] * 2, "cannot be read"),
    ],
)
def test_measurements_that_do_not_serve_give_their_cause(tmp_path, suffix, by_layer, cause):
    write_measurements(tmp_path / "out", suffix, by_layer)
    scales, account = read_measurements(str(tmp_path / "out"), 2)
    assert (scales, cause in account) == ({}, True)
