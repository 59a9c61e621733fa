"""Adapters against peft, through the offline LLM."""

import copy

import pytest

from tests.support.adapters import ATTENTION, assert_adapted, make_adapter, mixed_adapters
from tests.support.devices import DEVICES
from tests.support.families import flags_of
from tests.support.models import Judge, tiny
from tests.support.offline import (
    EAGER,
    PROMPTS,
    assert_answers,
    assert_rounds_like_transformers,
    generate,
    open_llm,
)
from tests.support.processes import Child, isolated
from tests.support.quantized import assert_like_twin, quantized

slow = pytest.mark.slow
OWN_PROMPTS = PROMPTS[1:7:2]


def answer_together(folder, adapters, own_prompts=OWN_PROMPTS, **options):
    """For the base model and each adapter: the answers to the same prompts. There are two slots."""
    from vllm.lora.request import LoRARequest

    llm = open_llm(folder, enable_lora=True, max_loras=2, max_lora_rank=8, **options)
    at_ready = llm.collective_rpc("compiled")
    requests = [None, *(LoRARequest(f"a{number}", number + 1, path) for number, path in enumerate(adapters))]
    prompts = [tokens for tokens in own_prompts for _ in requests]
    answers = generate(llm, prompts, requests * len(own_prompts), logprobs=0)
    at_end = llm.collective_rpc("compiled")
    if not options.get("enforce_eager"):
        assert at_ready[0]["graphs"] > 0
        assert at_end == at_ready
    llm.llm_engine.engine_core.shutdown()
    return [answers[first :: len(requests)] for first in range(len(requests))]


def check(device_type, model, adapters, assert_like=assert_answers, **options):
    folder, base = model
    of_base, *adapted = isolated(device_type, answer_together, folder, [path for path, _ in adapters], **options)
    assert_like(base, of_base)
    for (_, judge), answers in zip(adapters, adapted, strict=True):
        assert_like(judge, answers)
        assert_adapted(base, answers, judge)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.cpu_too("-1")
def test_mixed_adapters_match_peft(device_type, ranks):
    compiled = (device_type, ranks) == (DEVICES[-1], 1)
    model = tiny("llama")
    check(device_type, model, mixed_adapters(model[1]), tensor_parallel_size=ranks, **({} if compiled else EAGER))


def test_in_bfloat16(device_type):
    def assert_like(judge, answers):
        assert_rounds_like_transformers(judge, "bfloat16", answers)

    model = tiny("llama")
    check(device_type, model, mixed_adapters(model[1]), assert_like, dtype="bfloat16", **EAGER)


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_compiled(device_type, ranks):
    model = tiny("llama")
    check(device_type, model, mixed_adapters(model[1]), tensor_parallel_size=ranks)


@pytest.mark.parametrize(
    ("scheme", "ranks"),
    [("awq", 1), pytest.param("fp8-dynamic", 2, marks=slow), pytest.param("fp8-block", 1, marks=slow)],
)
def test_over_quantized_weights(scheme, ranks):
    def assert_like(judge, answers):
        assert_like_twin(judge, answers, scheme, rounds_inputs=DEVICES[-1] == "hpu")

    model = quantized("llama", scheme)
    check(DEVICES[-1], model, mixed_adapters(model[1])[:2], assert_like, tensor_parallel_size=ranks, **EAGER)


OTHER_MODELS = {
    "phi3": ("qkv_proj", "o_proj", "gate_up_proj", "down_proj"),  # its checkpoint has them fused
    "gemma2": "all-linear",
    "gemma4": "all-linear",
    "gemma4_e4b": ATTENTION,  # whose later layers have no keys of their own
    "qwen3_5": r".*language_model.*\.(q|k|v|o|gate|up|down)_proj",
    "qwen2_5_vl": r".*language_model.*_proj",
}


@pytest.mark.parametrize("ranks", [pytest.param(1, marks=slow), 2])
@pytest.mark.parametrize(
    "name", [name if name in ("phi3", "gemma4") else pytest.param(name, marks=slow) for name in OTHER_MODELS]
)
def test_other_models(name, ranks):
    model = tiny(name)
    adapters = [make_adapter(model[1], targets=OTHER_MODELS[name])]
    check(DEVICES[-1], model, adapters, tensor_parallel_size=ranks, **EAGER, **flags_of(name))


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("qwen3_vl", marks=slow)])
def test_adapters_from_other_classes_and_with_an_untrained_tower(name):
    """The tower's entries include a convolution. The last adapter was trained without the head."""
    from transformers import AutoModelForCausalLM

    folder, judge = tiny(name)
    adapters = [make_adapter(judge, targets=("q_proj", "up_proj", "qkv", "proj"), untrained="visual")]
    if name == "qwen3_5":
        adapters.append(make_adapter(Judge(AutoModelForCausalLM.from_pretrained(folder)), seed=1))
    path, adapted = make_adapter(Judge(judge.model.model), seed=2)
    with_head = copy.deepcopy(judge.model)
    with_head.model = adapted.model.base_model.model
    check(DEVICES[-1], (folder, judge), [*adapters, (path, Judge(with_head))], **EAGER, **flags_of(name))


@slow
def test_a_trained_tower_is_refused():
    folder, judge = tiny("qwen3_5")
    path, _ = make_adapter(judge, targets=("q_proj", "qkv"))
    with Child(DEVICES[0], answer_together, folder, [path], **EAGER, **flags_of("qwen3_5")) as child:
        child.assert_refused("it changes model.visual.blocks.0.attn.qkv")


@pytest.mark.parametrize(
    ("name", "options", "named"),
    [("gpt2", {}, "for GPT2LMHeadModel"), ("llama", {"lora_target_modules": ["none"]}, "--lora-target-modules")],
)
def test_a_model_that_can_take_no_adapter_is_refused(name, options, named):
    with Child(DEVICES[0], answer_together, tiny(name)[0], [], **EAGER, **options) as child:
        child.assert_refused(named)
