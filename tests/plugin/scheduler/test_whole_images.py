from tests.support.devices import DEVICES
from tests.support.offline import EAGER, open_llm
from tests.support.processes import isolated
from tests.support.vision import LIMITS, ask, picture, tiny_vision

IMAGE = picture(50, 50)
# A chunk of 80 tokens would end at each place in an image that the encoder cache has from the first prompt on.
PROMPTS = [
    (IMAGE,),
    *((letter * length, IMAGE) for letter, length in zip("abcdefg", (41, 42, 43, 60, 77, 78, 79), strict=True)),
]


def ask_one_by_one(folder, prompts, **options):
    llm = open_llm(folder, **LIMITS, **options)
    return [ask(llm, [each])[0] for each in prompts]


def test_no_chunk_ends_within_an_image_that_is_in_the_encoder_cache():
    folder, judge = tiny_vision("gemma3")
    answers = isolated(DEVICES[0], ask_one_by_one, folder, list(map(judge.prompt, PROMPTS)), **EAGER)
    judge.assert_answers(PROMPTS, answers)
