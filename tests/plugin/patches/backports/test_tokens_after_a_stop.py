from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, generate, open_llm
from tests.support.processes import isolated
from tests.support.speculation import NGRAMS

LETTER = 64  # "a"
COUNTS = range(1, 12)


def answer(folder, **options):
    llm = open_llm(folder, speculative_config=NGRAMS, **options)
    params = {"allowed_token_ids": [LETTER], "logprobs": 0, "max_tokens": 30}
    return [generate(llm, [[LETTER] * 8], stop=["a" * count], **params)[0] for count in COUNTS]


def test_tokens_and_logprobs_end_with_the_stop_string():
    answers = isolated(DEVICES[0], answer, tiny("llama")[0], **EAGER)
    assert [(tokens, len(logprobs)) for _, tokens, logprobs in answers] == [([LETTER] * n, n) for n in COUNTS]
