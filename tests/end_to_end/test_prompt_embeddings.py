"""Prompts that come as embeddings, against transformers' `inputs_embeds`."""

import base64
import io
import itertools

import pytest
import torch

from tests.plugin.worker.test_images import ask_under_pressure
from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, open_llm
from tests.support.processes import isolated
from tests.support.server import Server, prompt, together
from tests.support.speculation import NGRAMS
from tests.support.vision import ask

slow = pytest.mark.slow


def embedded(judge, tokens):
    return judge.model.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long)).detach()


def soft_prompt(judge, length, seed=0):
    """No token has these embeddings."""
    return (embedded(judge, prompt(length, seed)) + embedded(judge, prompt(length, f"other {seed}"))) / 2


def assert_greedy(judge, embeddings, output, logprobs):
    with torch.no_grad():
        inputs = torch.cat((embeddings, embedded(judge, output[:-1])))
        scores = judge.model(inputs_embeds=inputs[None]).logits[0, len(embeddings) - 1 :].log_softmax(-1)
    assert logprobs == pytest.approx(scores[range(len(output)), output].tolist(), abs=1e-3)
    assert logprobs == pytest.approx(scores.amax(-1).tolist(), abs=2e-3)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return base64.b64encode(file.getvalue()).decode()


def test_a_compiled_server_with_a_small_cache():
    flags = "--enable-prompt-embeds --max-model-len 500 --max-num-batched-tokens 32 --num-gpu-blocks-override 40"
    with Server(DEVICES[-1], flags) as server:
        judge = server.judge

        def answer(embeddings):
            choice = server.complete(None, 100, prompt_embeds=saved(embeddings), logprobs=0)
            return choice["token_ids"], choice["logprobs"]["token_logprobs"]

        prompts = [soft_prompt(judge, length, seed) for length in (1, 33, 150) for seed in (0, 1, 0)]
        plain = [(prompt(60, seed), 30) for seed in range(3)]
        answers, _ = together(
            lambda ask: ask(), [lambda: together(answer, prompts), lambda: server.assert_right(plain)]
        )
        for embeddings, (output, logprobs) in zip(prompts, answers, strict=True):
            assert_greedy(judge, embeddings, output, logprobs)
        assert server.metric("vllm:num_preemptions_total") > 0

        penalized = {"repetition_penalty": 0.1}  # which would favour a made-up token of the prompt
        expected = judge.model.generate(inputs_embeds=prompts[3][None], max_new_tokens=4, do_sample=False, **penalized)
        assert server.tokens(None, 4, prompt_embeds=saved(prompts[3]), **penalized) == expected[0].tolist()

        width = prompts[0].shape[1]
        for options in (
            {"prompt_embeds": "no base64"},
            {"prompt_embeds": base64.b64encode(b"no tensor").decode()},
            {"prompt_embeds": saved([1, 2])},
            {"prompt_embeds": saved(torch.zeros(0, width))},
            {"prompt_embeds": saved(torch.zeros(3, width + 1))},
            {"prompt_embeds": saved(torch.zeros(3, width, dtype=torch.int32))},
            {"prompt_embeds": saved(torch.full((3, width), torch.nan))},
            {"prompt_embeds": saved(torch.full((3, width), 1e300, dtype=torch.float64))},
            {"prompt_embeds": saved(torch.zeros(501, width))},
            {"prompt_embeds": saved(torch.zeros(1, dtype=torch.float16).expand(10**10, width))},
            {"prompt_embeds": saved(torch.sparse_coo_tensor([[0], [0]], [1.0], (10**10, width)))},
            {"prompt_embeds": saved(prompts[0]), "prompt_logprobs": 1},
        ):
            response = server.post(None, 2, **options)
            assert response.status_code == 400, (options, response.text)
        huge = saved(torch.full((40, width), 3e38))
        together(lambda ask: ask(), [lambda: server.post(None, 30, prompt_embeds=huge), server.assert_well])

        parts = [{"type": "text", "text": "before"}, {"type": "prompt_embeds", "data": saved(prompts[3])}]
        body = {"messages": [{"role": "user", "content": parts}], "max_tokens": 2}
        assert server.http.post("/v1/chat/completions", json=body).status_code == 200
        server.assert_well()
        server.assert_nothing_compiled()


def penalized_twice(folder, mixed):
    """The second time, the start of the prompt is in the cache."""
    llm = open_llm(folder, enable_prompt_embeds=True, enforce_eager=True)
    return [ask(llm, [mixed], repetition_penalty=1e-3, max_tokens=1, allowed_token_ids=[0, 1])[0][1] for _ in range(2)]


def test_token_0_among_embeddings_counts_for_the_repetition_penalty():
    folder, judge = tiny("llama")
    for seed in itertools.count():
        tokens = [0, *(token + 2 for token in prompt(40, seed))]
        zero, one = judge.logits(tokens)[-1, :2]
        if 0.01 < zero < one:  # so that only the penalty's reward picks it
            break
    marks = [place != 20 for place in range(len(tokens))]
    mixed = {"prompt_embeds": embedded(judge, tokens), "prompt_token_ids": tokens, "prompt_is_token_ids": marks}
    assert isolated(DEVICES[0], penalized_twice, folder, mixed, env=EAGER["env"]) == [[0], [0]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3", {}),
        pytest.param("granite4", {}, marks=slow),
        pytest.param("llama", {"pipeline_parallel_size": 2}, marks=slow),
        pytest.param("llama", {"tensor_parallel_size": 2}, marks=slow),
        pytest.param("llama", {"speculative_config": NGRAMS}, marks=slow),
    ],
)
def test_offline_and_mixed_with_tokens(name, options):
    folder, judge = tiny(name)
    tokens = prompt(120)
    is_token = [place % 50 < 30 for place in range(120)]
    soft = soft_prompt(judge, 120)
    mixed = torch.where(torch.tensor(is_token)[:, None], embedded(judge, tokens), soft)
    prompts = [
        {"prompt_embeds": soft.double()},
        {"prompt_embeds": soft, "prompt_token_ids": tokens, "prompt_is_token_ids": is_token},
        {"prompt_embeds": soft[:17]},
    ]
    answers, _ = isolated(
        DEVICES[-1], ask_under_pressure, folder, prompts, enable_prompt_embeds=True, **options, **EAGER
    )
    for embeddings, (_, output, logprobs) in zip(2 * [soft, mixed, soft[:17]], answers, strict=True):
        assert_greedy(judge, embeddings, output, logprobs)
