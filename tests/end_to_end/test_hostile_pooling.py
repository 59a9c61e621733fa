"""No request to an embedder or a reranker crashes or hangs the server, or gets a 500 for its own content."""

import pytest

from tests.support.devices import DEVICES
from tests.support.hostile import send, try_every_field
from tests.support.offline import EAGER
from tests.support.pooling import tiny_pooler
from tests.support.server import Server
from vllm_gaudi.plugin.frontend import limits

FLAGS = "--enforce-eager --runner pooling --max-model-len 128 --max-num-batched-tokens 192"
TOO_MANY = ["a"] * (limits.MAX_SEQUENCES + 1)


@pytest.mark.parametrize(
    ("name", "route", "too_many", "seeds"),
    [
        ("bert", "/v1/embeddings", {"input": TOO_MANY}, [0]),
        pytest.param("bert", "/pooling", {"input": TOO_MANY}, [1, 2, 3], marks=pytest.mark.slow),
        pytest.param("bert_scores", "/rerank", {"query": "a", "documents": TOO_MANY}, [0, 1], marks=pytest.mark.slow),
    ],
)
def test_each_field_gets_an_answer_or_a_refusal(name, route, too_many, seeds):
    with Server(DEVICES[0], FLAGS, tiny_pooler(name), EAGER["env"]) as server:
        status, text = send(server, route, too_many)
        assert (status, "number of prompts or inputs" in text) == (400, True)

        for seed in seeds:
            statuses, faults = try_every_field(server, seed)
            assert faults == [], "\n".join(faults)
            assert statuses[route, 200] > 0
