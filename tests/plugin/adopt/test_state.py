"""The precision of state layers."""

import copy

import numpy as np
import pytest
import torch

from tests.support.devices import DEVICES, needs_standin
from tests.support.models import Judge, tiny
from tests.support.offline import EAGER, assert_answers, generate, open_llm, worker_of
from tests.support.processes import isolated
from tests.support.quantized import rewritten
from tests.support.server import prompt
from vllm_gaudi.cache.state.layer import state_layers

slow = pytest.mark.slow
TOKENS = 600


def with_long_memory():
    """Its heads forget so little at each token that bfloat16 would round that away."""
    folder, judge = tiny("granite4")
    model = copy.deepcopy(judge.model)
    model.model.layers[0].mamba.A_log.data.fill_(-7)
    return rewritten(folder, lambda tensors: tensors["model.layers.0.mamba.A_log"].fill_(-7)), Judge(model)


def decode_and_reread(folder):
    from vllm import SamplingParams

    llm = open_llm(folder, dtype="bfloat16", enforce_eager=True, max_model_len=1024, max_num_batched_tokens=1024)
    ((tokens, output, decoded),) = generate(llm, [prompt(5)], logprobs=0, max_tokens=TOKENS, temperature=1, seed=0)
    whole = {"prompt_token_ids": tokens + output}
    (result,) = llm.generate(whole, SamplingParams(max_tokens=1, prompt_logprobs=0), use_tqdm=False)
    reread = [report[token].logprob for token, report in zip(output, result.prompt_logprobs[5:], strict=True)]
    return tokens, output, decoded, reread


def test_a_long_answer_in_bfloat16_is_as_precise_as_a_prompt():
    folder, judge = with_long_memory()
    tokens, output, *both = isolated(DEVICES[0], decode_and_reread, folder, env=EAGER["env"])
    exact = np.array(judge.logprobs(tokens, output)[4:])
    decoded, reread = (abs(logprobs - exact)[TOKENS // 2 :].mean() for logprobs in both)
    assert decoded < 1.3 * reread


def state_dtypes(folder, **options):
    return state_layers(worker_of(open_llm(folder, dtype="bfloat16", **options)).model)[0].spec.state_dtypes


@slow
@pytest.mark.parametrize(
    ("name", "options", "dtype"),
    [("qwen3_next", {}, torch.float32), ("granite4", {"mamba_ssm_cache_dtype": "float16"}, torch.float16)],
)
def test_the_state_is_in_float32_unless_a_flag_says_otherwise(name, options, dtype):
    assert isolated(DEVICES[0], state_dtypes, tiny(name)[0], **EAGER, **options) == (torch.bfloat16, dtype)


def answers_and_eager_ops(folder, **options):
    llm = open_llm(folder, **options)
    answers = generate(llm, logprobs=0)
    llm.collective_rpc("compiled")
    return answers, [row.split("\t")[0] for row in torch.ops.standin.census()]


def delta_net(env, **options):
    folder, judge = tiny("qwen3_next")
    env = {"VLLM_SKIP_WARMUP": "1", "STANDIN_BREAK": "l2_norm", **env}
    return judge, *isolated("hpu", answers_and_eager_ops, folder, env=env, **options)


@needs_standin
def test_a_delta_net_norms_a_prompt_with_the_bridges_kernel():
    judge, answers, _ = delta_net({}, enforce_eager=True)
    (single,) = (answer for answer in answers if len(answer[0]) == 1)
    assert_answers(judge, [single])
    with pytest.raises(AssertionError):
        assert_answers(judge, answers[-2:-1])


@slow
@needs_standin
def test_without_that_kernel_the_sum_leaves_the_graph():
    judge, answers, eager_ops = delta_net({"VLLM_GAUDI_FUSED_L2_NORM": "0"})
    assert_answers(judge, answers)
    assert "aten::sum" in eager_ops
