"""One request's keys or values overflow. Requests beside it and after it must not notice."""

import copy

import pytest
import torch

from tests.support.models import Judge, tiny
from tests.support.offline import assert_answers, assert_rounds_like_transformers, generate, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt

KEY_TOKEN = 260
VALUE_TOKEN = 261


def save_overflowing_model(dtype, folder):
    """Each of the two tokens alone has an embedding column, which the first layer's projection makes infinite."""
    model = copy.deepcopy(tiny("llama")[1].model).requires_grad_(False)
    attention = model.model.layers[0].self_attn
    for column, (token, projection) in enumerate(((KEY_TOKEN, attention.k_proj), (VALUE_TOKEN, attention.v_proj))):
        model.model.embed_tokens.weight[:, column] = 0
        model.model.embed_tokens.weight[token, column] = 1
        projection.weight[:, column] = torch.finfo(getattr(torch, dtype)).max / 2
    model.lm_head.weight[[KEY_TOKEN, VALUE_TOKEN]] = 0  # so that no sound request says them
    model.save_pretrained(folder)
    return Judge(model)


def answer_around_overflows(folder, dtype):
    llm = open_llm(folder, dtype=dtype, enforce_eager=True, skip_tokenizer_init=True, num_gpu_blocks_override=17)
    answers = []
    for token in (KEY_TOKEN, VALUE_TOKEN):
        overflowing = [token] * 47
        answers += generate(llm, [prompt(5), overflowing[:20], prompt(9), overflowing], logprobs=0)[::2]
        generate(llm, [[*prompt(number, "bad"), *overflowing] for number in range(4)])  # reaches every block
        answers += generate(llm, [prompt(45, seed) for seed in range(10)], logprobs=0)
    llm.collective_rpc("compiled")  # for the stand-in's findings
    return answers


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.cpu_too("-float16")
def test_the_others_match_transformers(device_type, dtype, tmp_path):
    judge = save_overflowing_model(dtype, tmp_path)
    assert not any(judge.in_dtype(dtype).logits([token, 1]).isfinite().all() for token in (KEY_TOKEN, VALUE_TOKEN))
    answers = isolated(device_type, answer_around_overflows, str(tmp_path), dtype, env={"VLLM_SKIP_WARMUP": "1"})
    if dtype == "float32":
        assert_answers(judge, answers)
    else:
        assert_rounds_like_transformers(judge, dtype, answers)
