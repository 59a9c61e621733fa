"""A budget with a reasoning parser. The compiled case shares the server of test_lora.py."""

from tests.support import thinking
from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.server import Server, prompt


def test_the_forced_phrase_stays_out_of_an_answer_whose_reasoning_ended_by_itself():
    flags = '--enforce-eager --reasoning-parser deepseek_r1 --reasoning-config {"reasoning_end_str":"!</think>"}'
    model = (thinking.with_think_tokens(), tiny("llama")[1])
    closing, exclamation = thinking.END
    with Server(DEVICES[0], flags, model, env={"VLLM_SKIP_WARMUP": "1"}) as server:
        opened = prompt(9) + thinking.START + prompt(2)
        assert server.tokens(opened, 8, thinking_token_budget=5)[3:5] == [exclamation, closing]
        closed = [*opened, closing]
        server.judge.assert_greedy(closed, server.tokens(closed, 8, thinking_token_budget=5), 8)
