"""Adapters on state layers, latent attention, routers, experts, embeddings and heads, against peft."""

import copy
import json
import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.plugin.adopt.test_lora import answer_together, check
from tests.support.adapters import ATTENTION, make_adapter
from tests.support.devices import DEVICES, needs_standin
from tests.support.families import flags_of
from tests.support.heads import head
from tests.support.models import Judge, scratch, tiny
from tests.support.offline import EAGER, PROMPTS, assert_rounds_like_transformers
from tests.support.processes import Child
from tests.support.quantized import assert_like_twin, mxfp4, quantized

slow = pytest.mark.slow
ALL = {"targets": "all-linear", "untrained": "visual"}
GATED = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
MAMBA = (*ATTENTION, "in_proj", "up_proj")  # peft refuses these models' out_proj
TRAINED = {
    "qwen3_next": ALL,
    "deepseek_v2": ALL,
    "glm5": ALL,
    "qwen3_5_moe": {**ALL, **GATED},
    "granite4": ALL,
    "lfm2": ALL,
    "falcon_h1": {"targets": MAMBA},
    "nemotron_3": {"targets": MAMBA, "target_parameters": ["experts.up_proj", "experts.down_proj"]},
    "mixtral": ALL,
    "gemma4_moe": {**ALL, **GATED},
    "gpt_oss": {**ALL, **GATED},
}
TABLES = ("embed_tokens", "lm_head")
WHOLE_TABLES = {"enforce_eager": True, "env": {**EAGER["env"], "VLLM_GAUDI_TRAINED_TABLES": "1"}}


def three_adapters(name, judge):
    """In two slots, so one that leaves the experts alone follows one that does not."""
    own = TRAINED[name]
    return [
        make_adapter(judge, **own),
        make_adapter(judge, 8, **own, seed=1),
        make_adapter(judge, 2, ("q_proj", "q_a_proj")),
    ]


def check_family(device_type, name, **options):
    model = tiny(name)
    check(device_type, model, three_adapters(name, model[1]), **flags_of(name), **options)


def test_all_linear_layers_of_a_hybrid_with_experts():
    check_family(DEVICES[0], "qwen3_next", **EAGER)


@slow
def test_all_linear_layers_beside_a_latent_when_compiled():
    check_family(DEVICES[-1], "deepseek_v2")


@slow
@pytest.mark.parametrize("name", TRAINED)
def test_every_family_on_two_ranks(name):
    check_family(DEVICES[-1], name, tensor_parallel_size=2, **EAGER)


@slow
@pytest.mark.parametrize(
    ("device_type", "name", "options"),
    [
        (DEVICES[0], "qwen3_next", {}),
        (DEVICES[-1], "glm5", {}),
        (DEVICES[-1], "mixtral", {"tensor_parallel_size": 2, "enable_expert_parallel": True, **EAGER}),
        (DEVICES[0], "deepseek_v2", {"pipeline_parallel_size": 2, **EAGER}),
    ],
    ids=["compiled on the CPU", "compiled beside an indexer", "expert parallel", "pipeline"],
)
def test_beside_other_options(device_type, name, options):
    check_family(device_type, name, **options)


@slow
def test_in_bfloat16(device_type):
    def assert_like(judge, answers):
        assert_rounds_like_transformers(judge, "bfloat16", answers)

    check_family(device_type, "deepseek_v2", assert_like=assert_like, own_prompts=PROMPTS, dtype="bfloat16", **EAGER)


@slow
@pytest.mark.parametrize("scheme", ["awq", "fp8-dynamic", "fp8-block"])
def test_over_quantized_experts(scheme):
    def assert_like(judge, answers):
        assert_like_twin(judge, answers, scheme, rounds_inputs=DEVICES[-1] == "hpu")

    model = quantized("qwen3_moe", scheme)
    check(DEVICES[-1], model, [make_adapter(model[1], **ALL)], assert_like, **EAGER)


@slow
def test_over_mxfp4_experts_that_ranks_share_unevenly():
    model = mxfp4()
    options = {"tensor_parallel_size": 2, **EAGER}
    check(DEVICES[0], model, [make_adapter(model[1], **TRAINED["gpt_oss"])], **options)


def saved(tensors, **config):
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return str(folder)


def with_a_module_for_each_expert(judge):
    """As peft saved them beside transformers 4. One expert has none. The judge has the adapter merged."""
    torch.manual_seed(0)
    model = copy.deepcopy(judge.model)
    tensors = {}
    for depth, layer in enumerate(model.model.layers):
        experts = layer.mlp.experts
        for number in range(1, len(experts.down_proj)):
            gate, up = experts.gate_up_proj.data[number].chunk(2)
            for name, weight in {"gate_proj": gate, "up_proj": up, "down_proj": experts.down_proj.data[number]}.items():
                module = f"base_model.model.model.layers.{depth}.mlp.experts.{number}.{name}"
                a = tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(8, weight.shape[1])
                b = tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(len(weight), 8)
                weight += 1.5 * b @ a
    return saved(tensors, lora_alpha=12), Judge(model)


def with_a_on_the_outputs(path, adapted, experts):
    """As older releases of peft saved the same change to all experts at once."""
    tensors = load_file(Path(path, "adapter_model.safetensors"))
    for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
        other = name.replace("lora_A", "lora_B")
        a, b = tensors[name], tensors[other]
        tensors[name] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
        tensors[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)
    return saved(tensors, **json.loads(Path(path, "adapter_config.json").read_text())), adapted


def test_each_form_in_which_experts_are_saved():
    model = _, judge = tiny("qwen3_moe")
    adapters = [
        with_a_module_for_each_expert(judge),
        with_a_on_the_outputs(*make_adapter(judge, **ALL), experts=6),
        make_adapter(judge, targets=("q_proj",), target_parameters=["experts.down_proj"]),
        make_adapter(judge, targets=("q_proj",), target_parameters=["experts.gate_up_proj"]),
    ]
    check(DEVICES[0], model, adapters, **EAGER)


def table_adapters(judge):
    return [
        make_adapter(judge, targets=("q_proj",), modules_to_save=list(TABLES), with_base_tables="auto"),
        make_adapter(judge, targets=TABLES, seed=1, with_base_tables="auto"),
        make_adapter(judge, targets=("q_proj",), seed=2, modules_to_save=["lm_head"], with_base_tables=True),
    ]


def test_embeddings_and_heads_when_compiled():
    """Gemma's are one table, which it scales on the way in and caps on the way out."""
    model = tiny("gemma2")
    check(DEVICES[-1], model, table_adapters(model[1]), env={"VLLM_GAUDI_TRAINED_TABLES": "1"})


@slow
@pytest.mark.parametrize("parallel", ["tensor_parallel_size", "pipeline_parallel_size"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_embeddings_and_heads_on_two_ranks(name, parallel):
    model = tiny(name)
    check(DEVICES[0], model, table_adapters(model[1]), **{parallel: 2}, **WHOLE_TABLES)


@slow
def test_tables_that_peft_keeps_tied():
    model = _, judge = tiny("gemma2")
    tied = {"ensure_weight_tying": True, "with_base_tables": "auto"}
    adapters = [
        make_adapter(judge, targets=("q_proj",), modules_to_save=["embed_tokens"], **tied),
        make_adapter(judge, targets=("embed_tokens",), **tied),
    ]
    check(DEVICES[0], model, adapters, **WHOLE_TABLES)


@slow
def test_embeddings_and_heads_that_a_drafter_borrows():
    own = head("eagle")
    check(DEVICES[0], (own.folder, own.judge), table_adapters(own.judge), speculative_config=own.asked, **WHOLE_TABLES)


@slow
def test_a_latent_beside_sparse_attention_and_mtp():
    own = head("sparse")
    adapters = [make_adapter(own.judge, **ALL)]
    check(DEVICES[0], (own.folder, own.judge), adapters, speculative_config=own.asked, **EAGER)


@slow
def test_tables_are_left_alone_where_the_head_has_a_type_of_its_own():
    def assert_like(judge, answers):
        assert_rounds_like_transformers(judge, "bfloat16", answers)

    model = tiny("gemma2")
    options = {"dtype": "bfloat16", "hf_overrides": {"head_dtype": "float32"}, **EAGER}
    check(DEVICES[0], model, [make_adapter(model[1])], assert_like, **options)


@slow
@needs_standin
def test_experts_get_no_room_by_default_where_that_would_be_much():
    folder, judge = tiny("qwen3_moe", num_experts=64)
    path, _ = make_adapter(judge, **ALL)
    options = {"enforce_eager": True, "env": {**EAGER["env"], "STANDIN_MEMORY_GIB": "0.0625"}}
    with Child("hpu", answer_together, folder, [path], **options) as child:
        child.assert_refused("VLLM_GAUDI_EXPERT_ADAPTERS")
    options["env"]["VLLM_GAUDI_EXPERT_ADAPTERS"] = "1"
    check("hpu", (folder, judge), [make_adapter(judge, **ALL)], **options)


def with_tensors(made, change):
    path = Path(made[0])
    tensors = change(load_file(path / "adapter_model.safetensors"))
    return saved(tensors, **json.loads((path / "adapter_config.json").read_text())), None


def overflowing_latent(judge):
    """Each half is finite, and their product is not."""
    made = make_adapter(judge, targets=("kv_b_proj",))
    return with_tensors(made, lambda tensors: {name: each * 1e30 for name, each in tensors.items()})


def with_experts_of_an_mtp_layer(judge):
    def change(tensors):
        return tensors | {name.replace(".model.model.", ".model.mtp."): each.clone() for name, each in tensors.items()}

    return with_tensors(make_adapter(judge, targets=(), **GATED), change)


def of_fewer_layers(_):
    return make_adapter(tiny("qwen3_moe", num_hidden_layers=1)[1], targets=(), **GATED)


def on_other_embeddings(judge):
    other = copy.deepcopy(judge.model)
    other.model.embed_tokens.weight.data[7] += 0.1
    return make_adapter(Judge(other), targets=TABLES, with_base_tables=True)


@slow
@pytest.mark.parametrize(
    ("name", "make", "named"),
    [
        ("llama", lambda judge: table_adapters(judge)[0], "VLLM_GAUDI_TRAINED_TABLES=1"),
        ("llama", on_other_embeddings, "other weights of model.embed_tokens"),
        ("llama", lambda judge: make_adapter(judge, targets=ATTENTION, modules_to_save=["up_proj"]), "the whole of"),
        ("qwen3_moe", lambda judge: make_adapter(judge, 9, (), **GATED), "room for 8"),
        ("qwen3_moe", lambda _: make_adapter(tiny("qwen3_moe", num_experts=5)[1], **ALL), "for another model"),
        ("qwen3_moe", with_experts_of_an_mtp_layer, "it changes mtp.layers.0"),
        ("qwen3_moe", of_fewer_layers, "nothing for the experts of layers.1"),
        ("deepseek_v2", overflowing_latent, "not finite"),
        ("mixtral", lambda judge: make_adapter(judge, targets=("w1", "w3")), "only square matrices"),
    ],
)
def test_what_cannot_be_applied_is_refused(name, make, named):
    folder, judge = tiny(name)
    with Child(DEVICES[0], answer_together, folder, [make(judge)[0]], **EAGER) as child:
        child.assert_refused(named)
