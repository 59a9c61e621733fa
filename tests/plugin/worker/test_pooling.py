"""Pooling models through the offline engine, against transformers."""

import copy

import pytest
import torch

from tests.support.devices import DEVICES, needs_0_36
from tests.support.offline import EAGER, only_start
from tests.support.pooling import TEXTS, PoolingJudge, open_pooler, options_of, pool, pool_in_batches, tiny_pooler
from tests.support.processes import Child, isolated

SECOND_TEXTS = [len(text) // 2 + 1 for text in TEXTS]
slow = pytest.mark.slow


def assert_pooled(device_type, name, task, tolerance=2e-4, **options):
    folder, judge = tiny_pooler(name)
    seconds = SECOND_TEXTS if name == "bert_scores" else None
    *batches, compiled = isolated(device_type, pool_in_batches, folder, task, seconds, **options_of(name), **options)
    expected = [judge(task, text, seconds and seconds[index]) for index, text in enumerate(TEXTS)]
    for results in batches:
        for result, right in zip(results, expected, strict=True):
            torch.testing.assert_close(torch.tensor(result), right, atol=tolerance, rtol=0)
    return compiled


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("bert", "embed"),
        pytest.param("bert_scores", "classify", marks=slow),
        pytest.param("bert_tags", "token_classify", marks=slow),
        pytest.param("modernbert", "embed", marks=slow),
        pytest.param("roberta", "embed", marks=slow),
        pytest.param("embedding_gemma2", "embed", marks=[slow, needs_0_36]),
        pytest.param("llama", "embed", marks=slow),
        pytest.param("qwen2", "embed", marks=slow),
        pytest.param("qwen2_both_ways", "embed", marks=slow),
        pytest.param("qwen3", "embed", marks=slow),
        pytest.param("qwen3", "token_embed", marks=slow),
    ],
)
@pytest.mark.cpu_too
def test_compiled_and_nothing_compiles_after_ready(device_type, name, task):
    assert not assert_pooled(device_type, name, task)


@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("bert_scores", "classify"),
        ("xlm_roberta_scores", "classify"),
        ("qwen3", "token_embed"),
        ("qwen3_scores", "classify"),
        ("modernbert", "embed"),
        pytest.param("roberta", "embed", marks=slow),
        pytest.param("bert", "token_embed", marks=slow),
    ],
)
def test_eagerly(device_type, name, task):
    """Qwen3's texts are cut into chunks, and found in the prefix cache when they come again."""
    assert_pooled(device_type, name, task, **EAGER)


def test_bfloat16_rounds_like_transformers(device_type):
    _, judge = tiny_pooler("bert")
    rounded = PoolingJudge(copy.deepcopy(judge.model).bfloat16(), judge.pooling)
    theirs = max((rounded("embed", text) - judge("embed", text)).abs().max() for text in TEXTS)
    assert_pooled(device_type, "bert", "embed", 2 * float(theirs), dtype="bfloat16", **EAGER)


@slow
@pytest.mark.parametrize(("name", "task"), [("bert_scores", "classify"), ("qwen3", "embed")])
def test_two_ranks(device_type, name, task):
    assert_pooled(device_type, name, task, tensor_parallel_size=2, **EAGER)


@slow
def test_fp8_weights_leave_the_head_on_the_host(device_type):
    assert_pooled(device_type, "qwen3_scores", "classify", 0.5, quantization="fp8", dtype="bfloat16", **EAGER)


def pool_with_bad_options(folder, **options):
    from vllm import PoolingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.pooling_params import LateInteractionParams

    llm = open_pooler(folder, task="token_embed", **options)
    for tokens, asked, message in (
        ([5, -1], {}, "vocabulary"),
        ([5], {"skip_reading_prefix_cache": False}, "cached tokens"),
        ([5], {"extra_kwargs": {"compressed_token_type_ids": "1"}}, "a position"),
        ([5], {"extra_kwargs": {"compressed_token_type_ids": [0, -1]}}, "a position"),
        ([5], {"late_interaction_params": LateInteractionParams("score_doc", "key")}, "late-interaction"),
    ):
        with pytest.raises(VLLMValidationError, match=message):
            llm.encode({"prompt_token_ids": tokens}, PoolingParams(**asked), pooling_task="token_embed")
    return pool(llm, "token_embed", TEXTS[:2])


def test_bad_options_are_refused_and_the_engine_lives():
    folder, judge = tiny_pooler("qwen3")
    results = isolated(DEVICES[0], pool_with_bad_options, folder, **options_of("qwen3"), **EAGER)
    torch.testing.assert_close(torch.tensor(results[1]), judge("token_embed", TEXTS[1]), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert", {"enable_chunked_prefill": True}, "Pass --no-enable-chunked-prefill"),
        pytest.param("bert", {"enable_prefix_caching": True}, "Pass --no-enable-prefix-caching", marks=slow),
        pytest.param("qwen3", {"enable_lora": True}, "LoRA for pooling models", marks=slow),
    ],
)
def test_refused_at_start_up(name, options, message):
    with Child(DEVICES[0], only_start, open_pooler, tiny_pooler(name)[0], **options_of(name), **options) as child:
        child.assert_refused(message)
