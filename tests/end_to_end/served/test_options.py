"""Request options, through the OpenAI API."""

import bisect
import json
import re
import string
from functools import partial

import jsonschema
import pytest

from tests.support.models import EOS, VOCABULARY
from tests.support.option_judge import penalised
from tests.support.server import prompt, together
from vllm_gaudi.step.options import MAX_LOGPROB_TOKEN_IDS

pytestmark = pytest.mark.cpu_too

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "warm": {"type": "boolean"}},
    "required": ["city", "warm"],
    "additionalProperties": False,
}
NO_SPACES = {"logit_bias": dict.fromkeys(["197", "198", "201", "220"], -100)}  # or a random model pads JSON forever


def test_penalties_see_the_whole_history_under_preemption(server):
    tokens = prompt(6) * 4
    options = [{}, {"frequency_penalty": 2}, {"presence_penalty": 2}, {"repetition_penalty": 1.5}] * 2
    before = server.metric("vllm:num_preemptions_total")
    outputs = together(lambda each: server.tokens(tokens, 100, **each), options)
    for each, output in zip(options, outputs, strict=True):
        server.judge.assert_greedy(tokens, output, 100, partial(penalised, tokens, each))
        assert (output == outputs[0]) == (not each)
    assert server.metric("vllm:num_preemptions_total") > before


def test_masks_and_stops(server):
    tokens = prompt(12)
    free = server.tokens(tokens, 12)
    assert server.tokens(tokens, 12, stop_token_ids=[free[4]]) == free[: free.index(free[4]) + 1]
    assert server.tokens(tokens, 12, temperature=1.5, min_p=1) == free
    assert server.tokens(tokens, 12, temperature=1.5, top_k=1) == free

    letters = {"allowed_token_ids": [64, 65, 66], "temperature": 2, "seed": 0}  # a, b and c
    text = server.complete(tokens, 80, **letters)["text"]
    assert set(text) == set("abc") and "ab" in text and "cc" in text
    assert server.complete(tokens, 80, stop=["ab"], **letters)["text"] == text[: text.index("ab")]
    assert not re.search("ab|cc", server.complete(tokens, 80, bad_words=["ab", "cc"], **letters)["text"])


def test_n_gives_distinct_and_repeatable_choices(server):
    first, second = (server.post(prompt(20), 10, n=3, temperature=1, seed=1).json()["choices"] for _ in range(2))
    assert first == second
    assert len({tuple(choice["token_ids"]) for choice in first}) == 3


def test_top_logprobs_and_ranks(server):
    tokens = prompt(40, "ranks")
    answer = server.complete(tokens, 1, prompt_logprobs=2, logprobs=4, return_tokens_as_token_ids=True)
    expected = server.judge.logits(tokens).log_softmax(-1)
    for token, row, report in zip(tokens[1:], expected, answer["prompt_logprobs"][1:], strict=False):
        assert set(map(int, report)) == {token, *row.topk(2).indices.tolist()}
        assert report[str(token)]["rank"] == (row >= row[token]).sum()
    best = {f"token_id:{int(i)}": float(value) for value, i in zip(*expected[-1].topk(4), strict=True)}
    assert answer["logprobs"]["top_logprobs"] == [pytest.approx(best, abs=1e-3)]


def test_logprobs_of_chosen_tokens(server):
    answer = server.complete(prompt(7), 1, logprobs=2, logprob_token_ids=[9, 200], return_tokens_as_token_ids=True)
    expected, (report,) = server.judge.logits(prompt(7))[-1].log_softmax(-1), answer["logprobs"]["top_logprobs"]
    assert [report["token_id:9"], report["token_id:200"]] == pytest.approx(expected[[9, 200]].tolist(), abs=1e-3)


def test_the_runner_has_room_for_all_the_chosen_tokens_that_vllm_admits(server):
    def ask(count):
        chosen = list(range(count))
        return server.post(prompt(7), 1, logprobs=1, logprob_token_ids=chosen, return_tokens_as_token_ids=True)

    assert ask(MAX_LOGPROB_TOKEN_IDS + 1).status_code == 400
    most = bisect.bisect(range(1, VOCABULARY), 200, key=lambda count: ask(count).status_code)
    assert most >= 128
    (report,) = ask(most).json()["choices"][0]["logprobs"]["top_logprobs"]
    expected = server.judge.logits(prompt(7))[-1].log_softmax(-1)[:most].tolist()
    assert [report[f"token_id:{token}"] for token in range(most)] == pytest.approx(expected, abs=1e-3)


def test_tags_in_vllm_xargs_are_ignored(server):
    server.judge.assert_greedy(prompt(5), server.tokens(prompt(5), 4, vllm_xargs={"tenant": "a", "tier": 2}), 4)


def test_grammars_bind_only_their_own_requests(server):
    grammars = [None, {"json": SCHEMA}, None, {"regex": r"[0-9]{3}-[a-f]{4}"}, None]
    grammars += [{"choice": ["left", "right"]}, {"grammar": 'root ::= "(" [xy]{2} ")"'}]

    def send(number):
        if grammars[number] is None:
            return server.tokens(prompt(7, number), 20)
        return server.complete("Go:", 60, structured_outputs=grammars[number], ignore_eos=False, **NO_SPACES)["text"]

    for turn in range(3):
        order = [(number + turn) % len(grammars) for number in range(len(grammars))]
        answers = dict(zip(order, together(send, order), strict=True))
        for number in (0, 2, 4):
            server.judge.assert_greedy(prompt(7, number), answers[number], 20)
        jsonschema.validate(json.loads(answers[1]), SCHEMA)
        assert re.fullmatch(r"[0-9]{3}-[a-f]{4}", answers[3])
        assert answers[5] in ("left", "right")
        assert re.fullmatch(r"\([xy]{2}\)", answers[6])


def test_a_named_tool_gets_valid_arguments(server):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA, "strict": True}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "temperature": 0, "max_tokens": 200}
    choice = {"type": "function", "function": {"name": "weather"}}
    answer = server.http.post("/v1/chat/completions", json={**body, "tool_choice": choice, **NO_SPACES}).json()
    (call,) = answer["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), SCHEMA)


def test_beam_search_finds_the_best_beams(server):
    tokens, beams = prompt(10, "beams"), [(0.0, [])]
    for _ in range(4):
        grown = [
            (score + value, [*beam, token])
            for score, beam in beams
            for token, value in enumerate(server.judge.logits(tokens + beam)[-1].log_softmax(-1).tolist())
        ]
        beams = sorted(grown, reverse=True)[:2]
    choices = server.post(tokens, 4, use_beam_search=True, n=2).json()["choices"]
    assert [choice["token_ids"] for choice in choices] == [beam for _, beam in beams]


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"prompt": [VOCABULARY]}, "vocabulary"),
        ({"thinking_token_budget": 5}, "thinking_token_budget"),
        ({"bad_words": ["\n"]}, "bad_words"),
        ({"allowed_token_ids": [64], "bad_words": ["aa"]}, "allowed_token_ids"),
        ({"repetition_detection": {"max_pattern_size": 2**64, "min_count": 2}}, "repetition_detection"),
        ({"kv_transfer_params": {"do_remote_decode": True}}, "kv_transfer_params"),
        ({"ec_transfer_params": {"a": 1}}, "ec_transfer_params"),
        ({"top_k": 2**64, "temperature": 1}, "top_k"),
        ({"stop_token_ids": [2**64]}, "stop_token_ids"),
        ({"allowed_token_ids": [EOS], "min_tokens": 2}, "allowed_token_ids"),
        ({"bad_words": [f"{number:060}" for number in range(50)]}, "bad_words"),
    ],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(server, options, named):
    response = server.post(prompt(5), 4, **options)
    assert (response.status_code, named in response.text) == (400, True), response.text


@pytest.mark.parametrize("stream", [False, True])
def test_a_message_says_why_it_has_ended(server, stream):
    def ending(**fields):
        model = server.http.get("/v1/models").json()["data"][0]["id"]
        body = {"model": model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "temperature": 0}
        response = server.http.post("/v1/messages", json={**body, "stream": stream, **fields})
        if not stream:
            return response.json()
        events = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]
        return next(event["delta"] for event in events if event["type"] == "message_delta")

    tool = {"name": "f", "input_schema": {"type": "object", "const": {}}, "strict": True}
    assert ending(tools=[tool], tool_choice={"type": "tool", "name": "f"})["stop_reason"] == "tool_use"
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 200, "temperature": 0}
    text = server.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["message"]["content"]
    letter = next(letter for letter in text if letter in string.ascii_letters)
    stopped = ending(stop_sequences=[letter])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", letter)
    assert ending(max_tokens=1)["stop_reason"] == "max_tokens"
