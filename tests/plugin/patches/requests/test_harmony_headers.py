"""With Harmony's own parser where its vocabulary is at hand, and otherwise with one that notes what it is given."""

import os
import re

import pytest

THOUGHT = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant"
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": 1}<|call|>'
ABANDONED = "<|channel|>commentary to=functions.f <|constrain|>json"
RESTARTS = [
    f"{ABANDONED}<|start|>assistant{CALL}",
    f'{ABANDONED}<|end|><|start|>assistant<|channel|>commentary<|message|>{{"a": 1}}<|call|>',
    f"<|channel|>final<|end|><|start|>assistant{CALL}",
]
OUTPUTS = [before + restart for before in ("", THOUGHT) for restart in (CALL, *RESTARTS)]


def parsed(outputs):
    from vllm.entrypoints.openai.parser.harmony_utils import get_encoding
    from vllm.parser import harmony

    results = []
    for output in outputs:
        parser = harmony.get_streamable_parser_for_assistant()
        for token in get_encoding().encode(output, allowed_special="all"):
            parser.process(token)
        results.append([(message.channel, message.recipient, message.content[0].text) for message in parser.messages])
    return results


@pytest.mark.skipif("TIKTOKEN_ENCODINGS_BASE" not in os.environ, reason="needs o200k_base.tiktoken")
def test_the_call_survives_a_restart_and_a_header_without_meaning_opens_the_answer(in_patched_vllm):
    *calls, answer = in_patched_vllm(parsed, [*OUTPUTS, "<|channel|><|message|>Yes.<|return|>"])
    call = ("commentary", "functions.f", '{"a": 1}')
    assert calls == [[call]] * 4 + [[("analysis", None, "So."), call]] * 4
    assert answer == [("final", None, "Yes.")]


class Letters:
    def encode(self, text, allowed_special):
        return re.findall(r"<\|\w+\|>|.", text)

    def decode(self, tokens):
        return "".join(tokens)


def handed_over(outputs):
    from unittest import mock

    from openai_harmony import StreamState
    from vllm.parser import harmony

    class Noting(list):
        process = list.append
        state = property(lambda self: StreamState.EXPECT_START if self else StreamState.HEADER)

    from vllm_gaudi.plugin.patches.patch import install
    from vllm_gaudi.plugin.patches.requests import harmony_headers

    notes = []
    harmony.get_streamable_parser_for_assistant = lambda: notes.append(Noting()) or notes[-1]
    install(harmony_headers)
    with mock.patch.object(harmony_headers, "get_encoding", Letters):
        for output in outputs:
            parser = harmony.get_streamable_parser_for_assistant()
            for token in Letters().encode(output, "all"):
                parser.process(token)
    return ["".join(each) for each in notes]


def test_the_parser_gets_one_header_for_each_message(in_vllm):
    assert in_vllm(handed_over, OUTPUTS) == [CALL] * 4 + [THOUGHT + CALL] * 4
