"""A GPT-OSS chat through vLLM's Harmony format. A tiny model is trained to reason, call a tool, and then answer."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.support.devices import DEVICES
from tests.support.models import BASE
from tests.support.server import Server

VOCABULARY_FOLDER = os.environ.get("TIKTOKEN_ENCODINGS_BASE")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not VOCABULARY_FOLDER, reason="needs o200k_base.tiktoken in TIKTOKEN_ENCODINGS_BASE"),
]

FLAGS = "--enable-auto-tool-choice --tool-call-parser openai"
ENV = {"VLLM_SYSTEM_START_DATE": "2025-01-01"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up.", "parameters": CITY}}]
QUESTION = [{"role": "user", "content": "Is it cold in Oslo?"}]
CALL = {"name": "weather", "arguments": '{"city":"Oslo"}'}
WITH_RESULT = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "-4"},
]
REPLIES = (
    "<|channel|>analysis<|message|>I need the tool.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>',
    "<|channel|>final<|message|>Yes, it is.<|return|>",
)
FIRST_SPECIAL = 199998


def harmony_tokenizer():
    from openai_harmony import load_harmony_encoding
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    encoding = load_harmony_encoding("HarmonyGptOss")
    specials = [encoding.decode([token]) for token in range(FIRST_SPECIAL, FIRST_SPECIAL + 15)]
    converted = TikTokenConverter(str(Path(VOCABULARY_FOLDER, "o200k_base.tiktoken"))).converted()
    converted.add_special_tokens(specials)
    return PreTrainedTokenizerFast(tokenizer_object=converted, eos_token="<|return|>")


def untrained(tokenizer):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "head_dim": 16, "num_local_experts": 4}
    ends = tokenizer.convert_tokens_to_ids(["<|return|>", "<|call|>"])
    config = AutoConfig.for_model("gpt_oss", **{**BASE, **sizes, "sliding_window": 24, "eos_token_id": ends})
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager")


def train(model, prompts, replies):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(80):
        optimizer.zero_grad()
        for prompt, reply in zip(prompts, replies, strict=True):
            logits = model(torch.tensor([prompt + reply[:-1]]), logits_to_keep=len(reply)).logits[0]
            F.cross_entropy(logits, torch.tensor(reply)).backward()
        optimizer.step()


def chat(server, messages, **options):
    body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 60, "return_token_ids": True}
    response = server.http.post("/v1/chat/completions", json=body | options)
    assert response.status_code == 200, response.text
    return response


def test_a_chat_with_reasoning_and_a_tool_call(tmp_path):
    tokenizer = harmony_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    model = untrained(tokenizer)
    model.save_pretrained(tmp_path)
    with Server(DEVICES[0], f"{FLAGS} --enforce-eager", (str(tmp_path), None), env=ENV) as server:
        first_token = {"max_tokens": 1, "allowed_token_ids": tokenizer.encode("<|channel|>")}
        prompts = [chat(server, each, **first_token).json()["prompt_token_ids"] for each in (QUESTION, WITH_RESULT)]

    train(model, prompts, [tokenizer.encode(reply) for reply in REPLIES])
    model.save_pretrained(tmp_path)
    with Server(DEVICES[-1], FLAGS, (str(tmp_path), None), env=ENV) as server:
        (called,) = chat(server, QUESTION).json()["choices"]
        assert called["finish_reason"] == "tool_calls"
        assert called["message"]["reasoning"] == "I need the tool."
        (call,) = called["message"]["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == ("weather", {"city": "Oslo"})

        lines = chat(server, WITH_RESULT, stream=True).iter_lines()
        deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
        assert "".join(delta.get("content") or "" for delta in deltas) == "Yes, it is."

        only_oslo = {"type": "object", "const": {"city": "Oslo"}}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": only_oslo, "strict": True}}]
        for choice in ("required", {"type": "function", "function": {"name": "weather"}}):
            (forced,) = chat(server, WITH_RESULT, tools=tools, tool_choice=choice, max_tokens=150).json()["choices"]
            assert json.loads(forced["message"]["tool_calls"][0]["function"]["arguments"]) == {"city": "Oslo"}
        server.assert_nothing_compiled()
