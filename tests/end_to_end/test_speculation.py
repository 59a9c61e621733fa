"""A server that speculates must answer as one that does not."""

import functools

import pytest
import torch

from tests.support import thinking
from tests.support.adapters import mixed_adapters
from tests.support.devices import DEVICES, needs_standin
from tests.support.heads import head
from tests.support.models import tiny
from tests.support.ngrams import plain_ngram_drafts
from tests.support.offline import EAGER
from tests.support.processes import isolated
from tests.support.quantized import rewritten
from tests.support.recording import record_decoding
from tests.support.server import Server, prompt, together
from tests.support.speculation import DRAFTS, NGRAMS, as_flag, by_model
from vllm_gaudi.plugin.compat import ON_0_26

slow = pytest.mark.slow
LIMITS = f"--max-model-len 200 --max-num-batched-tokens 64 --num-gpu-blocks-override 20 {thinking.FLAG}"
NO_DELAY = "" if ON_0_26 else "--no-async-scheduling"
UNCOMPILED = {"VLLM_SKIP_WARMUP": "1"}
LETTERS = {"allowed_token_ids": [64, 65, 66], "temperature": 2}  # a, b and c
ROUNDED = {"logprobs": None, "prompt_logprobs": None}  # the former holds the latter too
SCHEMA = {"type": "object", "properties": {"a": {"enum": ["xxxxxx", "xyxyxy"]}}, "required": ["a"]}
OPTIONS = [
    {},
    {"temperature": 1, "seed": 1},
    {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "seed": 2, "logprobs": 2},
    {"frequency_penalty": 0.3, "presence_penalty": 0.5, "allowed_token_ids": [1, 2, 3, 4], "logprobs": 0},
    {"repetition_penalty": 1.3, "echo": True, "logprobs": 1, "return_token_ids": False},
    {**LETTERS, "seed": 3, "bad_words": ["ab", "ccc"]},
    {**LETTERS, "seed": 4, "stop": ["abc"]},
    {**LETTERS, "seed": 5, "stop_token_ids": [65], "min_tokens": 9},
    {"structured_outputs": {"regex": "(ab){9}[0-9]{3}c{6}"}, "ignore_eos": False},
    {"structured_outputs": {"json": SCHEMA}, "temperature": 1, "seed": 6},
    {"structured_outputs": {"grammar": 'root ::= "(" [xy]{12} ")"'}},
    {"n": 2, "temperature": 1, "seed": 7},
    {"min_p": 0.9, "temperature": 1, "seed": 8},
    {"logit_bias": {"1": 8, "2": 8, "3": 7}, "temperature": 1, "seed": 9},
]
JOBS = [
    *((prompt(3 + number) * 4, 40, options) for number, options in enumerate(OPTIONS)),
    *((prompt(8) * 8 + prompt(own), 20, {}) for own in (0, 1, 30)),  # prefix hits
    *((prompt(10) * 18 + prompt(own), 20 - own, {}) for own in (0, 1, 18, 19)),  # to the length limit
    *((prompt(4) * 3 + thinking.START, 24, {"thinking_token_budget": budget}) for budget in (0, 5, 6)),
]


def answers_of(server, **options):
    def ask(job):
        tokens, count, own = job
        response = server.post(tokens, count, **own, **options)
        assert response.status_code == 200, (own, response.text)
        return response.json()["choices"]

    return together(ask, JOBS)


@functools.cache
def plain_answers():
    with Server(DEVICES[0], f"{LIMITS} --enforce-eager", env=UNCOMPILED) as server:
        answers = answers_of(server)
    for (tokens, count, options), (choice, *_) in zip(JOBS, answers, strict=True):
        if not options:
            server.judge.assert_greedy(tokens, choice["token_ids"], count)
    return answers


def assert_answers_as_without(server):
    for job, ours, plain in zip(JOBS, answers_of(server), plain_answers(), strict=True):
        for choice, expected in zip(ours, plain, strict=True):
            assert choice | ROUNDED == expected | ROUNDED, job
            if expected["logprobs"]:
                reports = [each["logprobs"]["top_logprobs"] for each in (choice, expected)]
                assert reports[0] == [each and pytest.approx(each, abs=1e-3) for each in reports[1]]
    assert server.metric("vllm:num_preemptions_total") > 0
    assert server.metric("vllm:prefix_cache_hits_total") > 0


def counted(server, tokens, count, **options):
    """For one request: the steps that had drafts, the drafts, and those that were accepted."""
    names = [f"vllm:spec_decode_num_{name}_total" for name in ("drafts", "draft_tokens", "accepted_tokens")]
    server.wait_until_idle()
    before = list(map(server.metric, names))
    server.tokens(tokens, count, **options)
    server.wait_until_idle()
    return [server.metric(name) - earlier for name, earlier in zip(names, before, strict=True)]


def drafter_with(change_head):
    def change(tensors):
        torch.manual_seed(0)
        tensors["lm_head.weight"] = change_head(tensors["lm_head.weight"])

    return by_model(rewritten(tiny("llama")[0], change))


@pytest.mark.parametrize(
    ("change_head", "least", "most", "flags"),
    [
        pytest.param(torch.clone, 1, 1, "--async-scheduling", id="always right"),
        pytest.param(torch.neg, 0, 0, "--async-scheduling", id="always wrong"),
        pytest.param(
            lambda weight: weight + 0.02 * torch.randn_like(weight), 0.1, 0.9, NO_DELAY, id="random, no delay"
        ),
        pytest.param(
            lambda weight: weight + 0.02 * torch.randn_like(weight),
            0.1,
            0.9,
            "--async-scheduling",
            id="random",
            marks=slow,
        ),
    ],
)
def test_no_draft_model_changes_an_answer(change_head, least, most, flags):
    flags += f" {LIMITS} --enforce-eager {as_flag(drafter_with(change_head))}"
    with Server(DEVICES[0], flags, env=UNCOMPILED) as server:
        assert_answers_as_without(server)
        _, drafts, accepted = counted(server, prompt(20), 60)
        assert least <= accepted / drafts <= most
        assert server.child.log.count("To keep the delay, pass --async-scheduling") == ("--async" not in flags)
        if least == 1:  # so drafts are not just thrown away under a grammar
            assert counted(server, prompt(20), 60, structured_outputs={"regex": "[^a]*"})[2] > 3


def plain_counts(tokens, answer, count):
    """`answer` goes on past `count`, since the last step does."""
    counts = [0, 0, 0]
    done = 1
    while done < count:
        drafts = plain_ngram_drafts(tokens + answer[:done], DRAFTS)
        accepted = next((place for place, draft in enumerate(drafts) if draft != answer[done + place]), len(drafts))
        counts = [counts[0] + bool(drafts), counts[1] + len(drafts), counts[2] + accepted]
        done += 1 + accepted
    return counts


def assert_true_metrics(server):
    options = {"allowed_token_ids": list(range(5)), "temperature": 1, "seed": 0}
    expected = plain_counts(prompt(9), server.tokens(prompt(9), 70, **options), 60)
    assert 0 < expected[2] < expected[1] < DRAFTS * expected[0]
    assert counted(server, prompt(9), 60, **options) == expected


def test_ngrams_compiled():
    with Server(DEVICES[-1], f"{LIMITS} {as_flag(NGRAMS)}") as server:
        assert_answers_as_without(server)
        assert_true_metrics(server)
        assert "To keep the delay" not in server.child.log
        server.assert_nothing_compiled()


@slow
def test_the_method_ngram_which_0_26_does_not_delay(device_type):
    with Server(device_type, f"{LIMITS} {as_flag({**NGRAMS, 'method': 'ngram'})}") as server:
        assert_answers_as_without(server)
        assert_true_metrics(server)
        assert server.child.log.count("To keep the delay, name the method ngram_gpu") == ON_0_26
        server.assert_nothing_compiled()


@slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_eagle_compiled(ranks):
    with Server(DEVICES[-1], f"{LIMITS} --tensor-parallel-size {ranks} {as_flag(head('eagle').asked)}") as server:
        assert_answers_as_without(server)
        server.assert_nothing_compiled()


@slow
def test_a_grammar_after_reasoning():
    """The grammar begins where the budget has ended the reasoning, which may be in the middle of a step."""
    folder = thinking.with_think_tokens()
    flags = f"--enforce-eager --reasoning-parser deepseek_r1 --async-scheduling {as_flag(by_model(folder))}"
    with Server(DEVICES[0], flags, (folder, tiny("llama")[1]), env=UNCOMPILED) as server:
        for budget in range(1, 7):
            options = {"thinking_token_budget": budget, "structured_outputs": {"regex": "(ab){4}"}}
            output = server.tokens(prompt(9) + thinking.START, 30, ignore_eos=False, **options)
            assert output[budget:-1] == [thinking.END[0], *[64, 65] * 4]


@pytest.mark.parametrize("asked", [lambda: NGRAMS, pytest.param(lambda: by_model(tiny("llama")[0]), marks=slow)])
def test_with_adapters(asked):
    adapters = mixed_adapters(tiny("llama")[1])
    modules = " ".join(f"{number}={folder}" for number, (folder, _) in enumerate(adapters))
    flags = f"{LIMITS} --enforce-eager --async-scheduling {as_flag(asked())} --enable-lora --max-loras 2"
    jobs = [(prompt(length // 5, number) * 5, number % 4) for number, length in enumerate([10, 190, 185, 20] * 3 + [9])]
    with Server(DEVICES[-1], f"{flags} --lora-modules {modules}", env=UNCOMPILED) as server:
        outputs = together(lambda job: server.tokens(job[0], 10, model=str(job[1])), jobs)
    for (tokens, number), output in zip(jobs, outputs, strict=True):
        adapters[number][1].assert_greedy(tokens, output, 10)


@needs_standin
@pytest.mark.parametrize(
    "asked",
    [
        pytest.param(lambda: NGRAMS, marks=slow),
        lambda: by_model(tiny("llama")[0]),
        pytest.param(lambda: head("eagle").asked, marks=slow),
    ],
)
def test_a_step_is_one_upload_and_one_read_for_which_the_device_does_not_wait(asked):
    requests = [{"temperature": 0}, {"top_p": 0.9, "frequency_penalty": 1, "bad_words": ["ab"]}]
    options = {"speculative_config": asked(), "async_scheduling": True, **EAGER}
    events, _ = isolated("hpu", record_decoding, tiny("llama")[0], requests, max_tokens=110, steps=15, **options)
    assert events.replace("E", "") == "UDw" * 15
