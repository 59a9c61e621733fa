"""--max-model-len past what the model's config states."""

import pytest

from tests.support.models import tiny
from tests.support.offline import assert_answers, generate, open_llm
from tests.support.processes import Child, isolated
from tests.support.server import prompt

ENV = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "VLLM_SKIP_WARMUP": "1"}


def answer_a_long_prompt(folder, **options):
    return generate(open_llm(folder, max_model_len=420, **options), [prompt(400)], logprobs=0)


@pytest.mark.parametrize("name", ["qwen3", "gpt2"], ids=["rotary", "learned"])
def test_a_table_that_is_too_short_is_refused_at_start_up(device_type, name):
    with Child(device_type, answer_a_long_prompt, tiny(name, max_position_embeddings=320)[0], env=ENV) as child:
        child.process.join(200)
        assert "StartupError: --max-model-len is 420, but the model's table of positions ends at 320." in child.failure


@pytest.mark.parametrize(
    "options",
    [{"model_impl": "transformers"}, {"hf_overrides": {"max_position_embeddings": 420}}],
    ids=["no table", "as advised"],
)
def test_a_model_that_can_go_on_is_served(device_type, options):
    folder, judge = tiny("qwen3", max_position_embeddings=320)
    assert_answers(judge, isolated(device_type, answer_a_long_prompt, folder, enforce_eager=True, env=ENV, **options))
