import torch

from tests.support.devices import DEVICES
from tests.support.offline import EAGER, SMALL
from tests.support.pooling import open_pooler, options_of, tiny_pooler
from tests.support.processes import isolated
from tests.support.server import prompt

TEXT = prompt(SMALL["max_model_len"])


def embed_in_few_steps(folder, **options):
    from vllm import PoolingParams

    engine = open_pooler(folder, **options).llm_engine
    engine.add_request("full", {"prompt_token_ids": TEXT}, PoolingParams(task="embed"))
    return [
        output.outputs.data.tolist() for _ in range(10) if engine.has_unfinished_requests() for output in engine.step()
    ]


def test_a_text_of_the_full_length_is_pooled_in_chunks():
    folder, judge = tiny_pooler("qwen3")
    results = isolated(DEVICES[0], embed_in_few_steps, folder, **options_of("qwen3"), **EAGER)
    torch.testing.assert_close(torch.tensor(results), judge("embed", TEXT)[None], atol=2e-4, rtol=0)
