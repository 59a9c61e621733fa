"""No request crashes or hangs the server, or gets a 500 for its own content."""

import json
import re

import pytest

from tests.support.hostile import bombard, send, try_every_field
from tests.support.hostile_values import nested
from tests.support.models import EOS
from tests.support.server import together
from vllm_gaudi.plugin.frontend import limits

USER = [{"role": "user", "content": "Hi"}]
DEAD_END = 'root ::= "ab" loop\nloop ::= loop'


def complete(server, **fields):
    return send(server, "/v1/completions", {"prompt": "Hi", "max_tokens": 8, **fields})


def test_random_requests_get_an_answer_or_a_refusal(server):
    statuses, faults = bombard(server, 300, seed=0)
    assert faults == [], "\n".join(faults)
    for route in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize"):
        assert statuses[route, 200] > 0
        assert statuses[route, 400] > 0


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_no_field_of_any_route_gets_a_500(server, seed):
    statuses, faults = try_every_field(server, seed)
    assert faults == [], "\n".join(faults)
    assert statuses["/inference/v1/generate", 200] > 0


@pytest.mark.slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("seed", range(1, 5))
def test_many_random_requests_with_huge_grammars(server, seed):
    statuses, faults = bombard(server, 2000, seed, huge=True)
    print(f"\n{dict(statuses)}")
    assert faults == [], "\n".join(faults)


REFUSED = {
    "a NUL in a regex": ({"structured_outputs": {"regex": "\0"}}, "holds a NUL"),
    "a NUL in a schema as text": ({"structured_outputs": {"json": '{"pattern": "\\u0000"}'}}, "holds a NUL"),
    "a schema that is only itself": ({"structured_outputs": {"json": {"$ref": "#"}}}, "grammar"),
    "a rule that is only itself": ({"structured_outputs": {"grammar": "root ::= root"}}, "no token can follow"),
    "an unknown token": ({"structured_outputs": {"grammar": 'root ::= "a"{20} Token(999)'}}, "cannot be used"),
    "a later dead end": ({"structured_outputs": {"grammar": DEAD_END}}, "no token can follow"),
    "a long grammar": ({"structured_outputs": {"regex": "a" * (limits.MAX_GRAMMAR_BYTES + 1)}}, "bytes"),
    "a deep schema as text": ({"structured_outputs": {"json": "[" * 5000 + "]" * 5000}}, "levels deep"),
    "a surrogate in a schema as text": ({"structured_outputs": {"json": '{"const": "\\ud800"}'}}, "surrogate"),
    "a field of the wrong type": ({"structured_outputs": True}, "structured_outputs|wrong form"),
    "a surrogate in a word": ({"bad_words": ["\ud800"]}, "bad_words holds a lone surrogate"),
    "a surrogate in a name": ({"request_id": "\ud800"}, "request_id holds a lone surrogate"),
    "a deep field": ({"user": nested(limits.MAX_NESTING + 1)}, "user may nest"),
    "a long body": ({"user": "a" * limits.MAX_BODY_BYTES}, "body may take"),
    "many stop strings": ({"stop": ["a"] * (limits.MAX_ENTRIES["stop"] + 1)}, "stop may hold"),
    "a long word": ({"bad_words": ["a" * (limits.MAX_CHARACTERS["bad_words"] + 1)]}, "characters"),
    "many sequences": ({"prompt": ["a"] * 200, "n": "200", "max_tokens": 10**6}, "number of prompts"),
    "many choices": ({"n": limits.MAX_CHOICES + 1}, "n may be at most"),
    "many allowed ids": ({"allowed_token_ids": [1] * 300_001}, "allowed_token_ids may hold"),
    "a long list for many choices": ({"allowed_token_ids": [1] * 200_000, "n": 100}, "for each prompt and choice"),
    "a long prompt for many choices": ({"prompt": "a" * 2**20, "n": 100}, "for each prompt and choice"),
    "a long query for many documents": ({"query": "a" * 30_000, "documents": ["a"] * 2000}, "for each prompt"),
    "many messages": ({"messages": [USER * 9000] * 2}, "16384 messages"),
    "a long text as token strings": ({"user": "a" * 2**20, "return_token_strs": True}, "return_token_strs"),
    "many values": ({"unknown": [0] * limits.MAX_VALUES}, "values"),
    "many strings": ({"unknown": ["\\"] * limits.MAX_STRINGS}, "strings"),
    "many lists": ({"unknown": [[]] * limits.MAX_CONTAINERS}, "lists and objects"),
    "a line break in a name": ({"request_id": "a\nERROR b"}, "no line break"),
    "a huge length penalty": ({"use_beam_search": True, "length_penalty": -1e308}, "length_penalty"),
    "a beam search that scores its prompt": ({"use_beam_search": True, "echo": True, "logprobs": 1}, "echo"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_400_says_what_is_wrong(server, case):
    fields, words = REFUSED[case]
    status, text = complete(server, **fields)
    assert status == 400, text
    assert re.search(words, text), text


@pytest.mark.parametrize(("field", "entry"), [("stop", "never"), ("stop_token_ids", 5), ("bad_words", "a")])
def test_a_list_at_its_limit_is_served(server, field, entry):
    status, text = complete(server, **{field: [entry] * limits.MAX_ENTRIES[field]})
    assert status == 200, text


def test_brackets_and_quotes_within_a_string_count_for_nothing(server):
    assert complete(server, unknown='[{"\\,' * limits.MAX_STRINGS * 2)[0] == 200


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages", "/tokenize"])
def test_many_errors_get_a_short_refusal(server, route):
    invalid = [{"role": 1}] * 20_000
    status, text = send(server, route, {"model": "a", "messages": invalid, "input": invalid, "max_tokens": 1})
    assert (status, len(text) < 8000) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_every_route_reports_a_bad_grammar(server, stream):
    model = server.http.get("/v1/models").json()["data"][0]["id"]
    schema = {"$ref": "#"}
    tools = {"tools": [{"name": "f", "input_schema": schema, "strict": True}], "tool_choice": {"type": "any"}}
    bodies = {
        "/v1/chat/completions": {"messages": USER, "structured_outputs": {"grammar": DEAD_END}},
        "/v1/responses": {"input": "Hi", "text": {"format": {"type": "json_schema", "name": "f", "schema": schema}}},
        "/v1/messages": {"model": model, "messages": USER, "max_tokens": 200, **tools},
    }
    for route, body in bodies.items():
        status, text = send(server, route, {**body, "stream": stream})
        assert (status, "The grammar" in text) == (400, True), (route, text)


def test_the_token_route_streams_choices_that_start_in_different_steps(server):
    options = {"n": 8, "max_tokens": 3, "ignore_eos": True}
    prompt = list(range(1, 15))  # eight of it do not fit in one step
    body = {"token_ids": prompt, "sampling_params": options, "stream": True}
    status, text = send(server, "/inference/v1/generate", body)
    assert status == 200, text
    choices = [json.loads(line[6:])["choices"][0] for line in text.splitlines() if line.startswith("data: {")]
    assert sorted(choice["index"] for choice in choices for _ in choice["token_ids"]) == sorted([*range(8)] * 3)


def test_a_message_without_a_role_is_refused(server):
    item = {"type": "reasoning", "id": "1", "summary": [{"type": "other", "text": "So"}]}
    assert send(server, "/v1/responses", {"input": [item], "max_output_tokens": 2})[0] == 400


@pytest.mark.parametrize(
    "options",
    [
        {"min_tokens": 4, "ignore_eos": False},
        {"ignore_eos": True},
        {"ignore_eos": True, "min_tokens": 8},
        {"allowed_token_ids": [1]},
        {"bad_words": ["a", "b"]},
    ],
    ids=str,
)
def test_a_request_ends_with_its_grammar_whatever_its_options(server, options):
    answer = server.complete("Go:", 8, structured_outputs={"choice": ["a", "b"]}, **options)
    assert answer["text"] in ("a", "b")
    assert answer["token_ids"][1:] == [EOS]
    assert answer["finish_reason"] == "stop"


def test_each_grammar_is_held_by_a_library_that_knows_all_of_it(server):
    """xgrammar does not know `multipleOf`, so vLLM picks llguidance for it."""
    sevens = {"json": {"type": "integer", "multipleOf": 7, "minimum": 10, "maximum": 99}}
    letter = {"structural_tag": json.dumps({"type": "structural_tag", "format": {"type": "regex", "pattern": "[xy]"}})}

    def text(grammar, seed):
        return server.complete("Go:", 40, structured_outputs=grammar, temperature=2, seed=seed)["text"]

    for seed in range(4):
        assert text(letter, seed) in ("x", "y")
        assert int(text(sevens, seed)) in range(14, 99, 7)


def test_a_large_schema_is_served(server):
    names = [f"city number {number}" for number in range(2000)]
    schema = nested(20, lambda inner: {"anyOf": [inner]}, {"enum": names})
    answers = together(lambda seed: server.complete(f"Go {seed}:", 40, structured_outputs={"json": schema}), range(4))
    assert all(json.loads(answer["text"]) in names for answer in answers)
