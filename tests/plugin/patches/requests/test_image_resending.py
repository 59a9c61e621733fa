import pytest

from tests.support.devices import DEVICES
from tests.support.offline import EAGER, open_llm
from tests.support.processes import isolated
from tests.support.vision import LIMITS, ask, picture, tiny_vision

IMAGE = picture(96, 96)


def ask_after_a_refusal(folder, too_long, sound, **options):
    llm = open_llm(folder, **LIMITS, **options)
    with pytest.raises(Exception, match="longer than the maximum model length"):
        ask(llm, [too_long])
    return ask(llm, [sound])


def test_an_image_of_a_refused_request_serves_the_next():
    folder, judge = tiny_vision("qwen2_5_vl")
    prompts = map(judge.prompt, [("a" * 450, IMAGE), ("a", IMAGE)])
    judge.assert_answers([("a", IMAGE)], isolated(DEVICES[0], ask_after_a_refusal, folder, *prompts, **EAGER))
