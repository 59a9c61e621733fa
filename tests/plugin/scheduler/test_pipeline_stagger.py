"""Three stages, through a server."""

import re

from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER
from tests.support.server import Server, prompt, together

PATTERN = "(ab|cd){8}"


def test_a_grammar_sees_each_token_in_time_beside_other_requests():
    model = tiny("llama", num_hidden_layers=3)
    with Server(DEVICES[0], "--pipeline-parallel-size 3 --enforce-eager", model, EAGER["env"]) as server:
        options = {"structured_outputs": {"regex": PATTERN}, "ignore_eos": False}
        jobs = [lambda text=text: server.complete(text, 20, **options)["text"] for text in ("one", "two", "three")]
        *texts, _ = together(
            lambda job: job(), [*jobs, lambda: server.assert_right([(prompt(200), 9), (prompt(3), 9)])]
        )
    assert all(re.fullmatch(PATTERN, text) for text in texts), texts
