"""Thousands of random requests on each kind of server, judged one by one."""

import pytest

from tests.support.adapters import make_adapter, mixed_adapters
from tests.support.devices import DEVICES
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.quantized import RoundingJudge, quantized
from tests.support.server import Server, prompt
from tests.support.soak import Traffic, soak
from tests.support.speculation import NGRAMS, as_flag

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]
LIMITS = "--max-model-len 500 --max-num-batched-tokens 32 --num-gpu-blocks-override 40"
THOUSANDS = 5


def soak_for_long(server, traffic):
    sent = []
    memory = []
    for seed in range(1, THOUSANDS + 1):
        sent.append(soak(server, 1000, seed, traffic))
        memory += server.ask_workers("memory_in_use")
    preempted = server.metric("vllm:num_preemptions_total")
    print(f"\n{dict(sum(sent[1:], sent[0]))}, {preempted:.0f} preemptions; after each thousand: {memory}")
    assert preempted > 0
    assert memory[-1]["requests"] <= 1  # the last one is released with the next step
    assert memory[-1]["device"] <= memory[0]["device"] + 2**16
    assert memory[-1]["host"] <= memory[0]["host"] * 1.02
    server.assert_nothing_compiled()


def test_a_dense_model(device_type):
    with Server(device_type, LIMITS, env={"VLLM_CONTIGUOUS_PA": "true", "VLLM_DEFRAG": "1"}) as server:
        soak_for_long(server, Traffic({None: server.judge}))


def test_offloading_with_drafts():
    with Server(DEVICES[-1], f"{LIMITS} {as_flag(NGRAMS)} --kv-offloading-size 0.002") as server:
        soak_for_long(server, Traffic({None: server.judge}))
        assert server.metric("vllm:external_prefix_cache_hits_total") > 0


def test_a_hybrid_model():
    with Server(DEVICES[-1], f"{LIMITS} --language-model-only", "qwen3_5") as server:
        soak_for_long(server, Traffic({None: server.judge}))


def with_adapters(judge, flags, made):
    """Gives the flags of a server that has these adapters too, and the judge of each model name."""
    modules = " ".join(f"a{number}={path}" for number, (path, _) in enumerate(made))
    judges = {None: judge, **{f"a{number}": adapted for number, (_, adapted) in enumerate(made)}}
    return f"{flags} --enable-lora --max-loras 2 --max-lora-rank 8 --lora-modules {modules}", judges


def test_a_hybrid_model_with_drafts_and_adapters_on_its_experts_and_head():
    model = _, judge = tiny("qwen3_next")
    made = [make_adapter(judge, targets="all-linear"), make_adapter(judge, targets=("embed_tokens", "lm_head"))]
    flags, judges = with_adapters(judge, f"{LIMITS} {as_flag(NGRAMS)}", made)
    with Server(DEVICES[-1], flags, model, env={"VLLM_GAUDI_SNAPSHOT_SHARE": "0.01"}) as server:
        soak_for_long(server, Traffic(judges))
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
        assert server.metric("vllm:prefix_cache_hits_total") > 0


def test_sparse_attention_with_mtp():
    own = head("sparse")
    with Server(DEVICES[-1], f"{LIMITS} {as_flag(own.asked)}", (own.folder, own.judge)) as server:
        soak_for_long(server, Traffic({None: own.judge}))


def test_fp8_with_speculation_and_adapters():
    """A token may be below the twin's best by what rounding to FP8 can take from one logit and add to another."""
    folder, twin = quantized("llama", "fp8-dynamic")
    tie = 2 * float((RoundingJudge(twin).logits(prompt(400)) - twin.logits(prompt(400))).abs().max())
    print(f"\nLogits within {tie:.3f} are a tie.")
    flags, judges = with_adapters(twin, f"{LIMITS} {as_flag(NGRAMS)}", mixed_adapters(twin))
    with Server(DEVICES[-1], flags, (folder, twin)) as server:
        soak_for_long(server, Traffic(judges, fp8_tie=tie))
        assert server.metric("vllm:spec_decode_num_accepted_tokens_total") > 0
