import torch
import torch.nn.functional as F

from tests.support.devices import DEVICES
from tests.support.offline import EAGER
from tests.support.pooling import tiny_pooler
from tests.support.server import Server, prompt

FLAGS = (
    "--runner pooling --max-model-len 32 --enforce-eager --pooler-config.seq_pooling_type MEAN "
    "--pooler-config.enable_chunked_processing true --pooler-config.max_embed_len 128"
)


def test_a_text_of_several_chunks_has_length_1_unless_the_request_says_otherwise():
    folder, judge = tiny_pooler("bert")
    texts = [prompt(70), prompt(9)]
    with Server(DEVICES[0], FLAGS, (folder, None), EAGER["env"]) as server:
        usual, raw = (
            server.http.post("/v1/embeddings", json={"input": texts, **options}).raise_for_status().json()["data"]
            for options in ({}, {"use_activation": False})
        )
    for index, text in enumerate(texts):
        chunks = [text[start : start + 32] for start in range(0, len(text), 32)]
        expected = F.normalize(sum(len(chunk) * judge("embed", chunk) for chunk in chunks), dim=0)
        torch.testing.assert_close(torch.tensor(usual[index]["embedding"]), expected, atol=2e-4, rtol=0)
        states = torch.cat([judge.model(torch.tensor([chunk])).last_hidden_state[0] for chunk in chunks])
        torch.testing.assert_close(torch.tensor(raw[index]["embedding"]), states.mean(0).detach(), atol=2e-4, rtol=0)
