"""A model with random weights calls a tool only if a grammar makes it."""

import json
import shutil

import pytest

from tests.support.devices import DEVICES
from tests.support.models import byte_tokenizer, tiny
from tests.support.offline import EAGER
from tests.support.server import Server

MARKS = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>')
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}
WHITE_SPACE = {str(token): -100 for token in byte_tokenizer().encode(" \n\t\r")}
CALL = ("weather", {"city": "Oslo"})


def events_of(server, route, body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    if not body["stream"]:
        return [response.json()]
    return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]


def first_call_in_chat(server, choice, stream):
    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": [tool], "tool_choice": choice, "stream": stream}
    ends_the_list = {str(byte_tokenizer().encode("]")[0]): 50}
    body.update(logit_bias=WHITE_SPACE | ends_the_list, temperature=0, max_tokens=100)
    choices = [event["choices"][0] for event in events_of(server, "/v1/chat/completions", body)]
    parts = [
        call["function"] for each in choices for call in each["delta" if stream else "message"].get("tool_calls") or ()
    ]
    assert parts, choices
    return parts[0]["name"], json.loads("".join(part.get("arguments") or "" for part in parts))


@pytest.mark.parametrize("reasoning", ["--reasoning-parser gemma4", pytest.param("", marks=pytest.mark.slow)])
def test_a_forced_call_is_made_with_a_parser_that_sets_no_grammar(tmp_path, reasoning):
    folder, judge = tiny("llama")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    byte_tokenizer(others=MARKS).save_pretrained(tmp_path)
    flags = f"--enforce-eager --enable-auto-tool-choice --tool-call-parser gemma4 {reasoning}"
    with Server(DEVICES[0], flags, (str(tmp_path), judge), EAGER["env"]) as server:
        for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
            for stream in (False, True):
                assert first_call_in_chat(server, choice, stream) == CALL, (choice, stream)

        tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
        body = {"input": "Hi", "tools": [tool], "tool_choice": {"type": "function", "name": "weather"}, "stream": False}
        (response,) = events_of(server, "/v1/responses", {**body, "logit_bias": WHITE_SPACE, "temperature": 0})
        assert [(item["name"], json.loads(item["arguments"])) for item in response["output"]] == [CALL]
