"""Random bodies for every route that serves text: a good request, with grammars and awkward values planted in it."""

from tests.support.hostile_grammars import Grammars
from tests.support.hostile_values import spoil
from tests.support.models import EOS

SAMPLING = {
    "temperature": 1.0,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.1,
    "seed": 1,
    "n": 2,
    "presence_penalty": 1.0,
    "frequency_penalty": 1.0,
    "repetition_penalty": 1.2,
    "logit_bias": {str(EOS): 100.0},
    "allowed_token_ids": [64, 65, EOS],
    "bad_words": ["a", "bb"],
    "min_tokens": 4,
    "ignore_eos": True,
    "stop": ["b"],
    "stop_token_ids": [64],
    "prompt_logprobs": 1,
    "logprob_token_ids": [3],
    "repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2},
}
OPENAI = {
    **SAMPLING,
    "echo": True,
    "length_penalty": 1.0,
    "priority": 0,
    "cache_salt": "salt",
    "request_id": "name",
    "truncate_prompt_tokens": 5,
    "vllm_xargs": {"tenant": "a", "number": 1},
    "return_token_ids": True,
    "return_tokens_as_token_ids": True,
    "include_stop_str_in_output": True,
    "skip_special_tokens": False,
    "stream_options": {"include_usage": True, "continuous_usage_stats": True},
    "chat_template_kwargs": {"a": 1},
}
# Fields of SamplingParams that only the token route lets a client set.
INNER = {
    "logprobs": 1,
    "detokenize": False,
    "flat_logprobs": True,
    "output_kind": 1,
    "output_text_buffer_length": 1,
    "extra_args": {"a": 1},
    "_bad_words_token_ids": [[1, 2]],
    "_all_stop_token_ids": [1],
    "_eos_token_id": 1,
}
TOKENS = 12


class Bodies:
    def __init__(self, rng, huge, model):
        self.rng = rng
        self.model = model
        self.grammars = Grammars(rng, huge)

    def request(self):
        routes = {
            "/v1/completions": (8, self.completion),
            "/v1/chat/completions": (8, self.chat),
            "/v1/responses": (4, self.response),
            "/v1/messages": (2, self.message),
            "/inference/v1/generate": (2, self.token_request),
            "/v1/chat/completions/batch": (1, lambda: {**self.chat(), "messages": [self.messages(), self.messages()]}),
            "/v1/chat/completions/render": (1, self.chat),
            "/tokenize": (1, lambda: self.rng.choice([{"prompt": "Hi", "return_token_strs": True}, self.chat()])),
            "/detokenize": (1, lambda: {"tokens": [1, 2]}),
        }
        (route,) = self.rng.choices(list(routes), [weight for weight, _ in routes.values()])
        body = routes[route][1]()
        for _ in range(self.rng.choice([0, 0, 1, 1, 2])):
            body = spoil(self.rng, body)
        return route, body

    def chance(self, share):
        return self.rng.random() < share

    def some(self, options):
        return dict(self.rng.sample(list(options.items()), min(len(options), self.rng.choice([0, 1, 2, 3, 8]))))

    def options(self):
        options = {"max_tokens": TOKENS, "stream": self.chance(0.3), **self.some(OPENAI)}
        if "stream_options" in options:
            options["stream"] = True
        if self.chance(0.1):
            options.update(use_beam_search=True, max_tokens=3, length_penalty=self.rng.choice([1.0, -1e308, 39.0]))
        return options

    def constraint(self):
        kinds = [
            dict,
            lambda: {"structured_outputs": self.grammars.structured_outputs()},
            lambda: {"response_format": {"type": "json_schema", "json_schema": self.named_schema()}},
            lambda: {"response_format": self.grammars.structural_tag()},
        ]
        return self.rng.choices(kinds, [5, 6, 1, 1])[0]()

    def named_schema(self, key="schema"):
        return {"name": "f", key: self.grammars.schema(), "strict": True}

    def completion(self):
        prompt = self.rng.choice(["Hi", ["Hi", "Ho"], [1, 2, 3], [[1], [EOS]]])
        body = {"prompt": prompt, "logprobs": self.rng.choice([None, 0, 1]), "echo": self.chance(0.3)}
        return {**body, **self.options(), **self.constraint()}

    def messages(self):
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
        earlier = [
            {"role": "system", "content": [{"type": "text", "text": "Be brief"}]},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "1", "tool_call_id": "1"},
        ]
        return [*earlier[: self.rng.randrange(4)], {"role": "user", "content": "Hi"}]

    def chat(self):
        body = {"messages": self.messages(), **self.options()}
        if self.chance(0.2):
            body.update(logprobs=True, top_logprobs=2)
        if self.chance(0.6):
            return {**body, **self.constraint()}
        choice = self.rng.choice(["auto", "required", {"type": "function", "function": {"name": "f"}}])
        tool = {"type": "function", "function": self.named_schema("parameters")}
        return {**body, "tools": [tool], "tool_choice": choice}

    def response(self):
        items = [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "1"},
            {"type": "reasoning", "id": "1", "summary": [{"type": "summary_text", "text": "So"}]},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Ho"}]},
        ]
        body = {"input": self.rng.choice(["Hi", self.rng.sample(items, 3)]), "max_output_tokens": TOKENS}
        choice = self.rng.choice(["auto", "required", {"type": "function", "name": "f"}])
        kinds = [
            lambda: {"include": ["message.output_text.logprobs"], "top_logprobs": 2},
            lambda: {"text": {"format": {"type": "json_schema", **self.named_schema()}}},
            lambda: {"tools": [{"type": "function", **self.named_schema("parameters")}], "tool_choice": choice},
            lambda: {"structured_outputs": self.grammars.structured_outputs()},
        ]
        return {**body, "stream": self.chance(0.3), **self.some(OPENAI), **self.rng.choice(kinds)()}

    def message(self):
        messages = [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "1"}]},
            {"role": "user", "content": "Hi"},
        ]
        body = {"model": self.model, "messages": messages[self.rng.randrange(3) :], "max_tokens": TOKENS}
        if self.chance(0.5):
            body["tools"] = [{"name": "f", "input_schema": self.grammars.schema()}]
            body["tool_choice"] = self.rng.choice([{"type": "any"}, {"type": "tool", "name": "f"}])
        return {**body, "stream": self.chance(0.3), **self.some({"stop_sequences": ["a"], "system": "So", "top_k": 3})}

    def token_request(self):
        params = {"max_tokens": TOKENS, **self.some(SAMPLING), **spoil(self.rng, self.some(INNER))}
        if self.chance(0.3):
            params["structured_outputs"] = self.grammars.structured_outputs()
        return {"token_ids": [1, 2, 3], "sampling_params": params, "stream": self.chance(0.3)}
