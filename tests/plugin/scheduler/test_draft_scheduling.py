"""On a real engine, stepped by hand, so that a request arrives at each distance from another's end."""

from tests.support.adapters import mixed_adapters
from tests.support.devices import DEVICES
from tests.support.models import tiny
from tests.support.offline import EAGER, SMALL, open_llm
from tests.support.processes import isolated
from tests.support.server import prompt
from tests.support.speculation import DRAFTS, NGRAMS

LIMIT = SMALL["max_model_len"]


def overlap(folder, first, second, **options):
    """Both are a prompt, a count and an adapter's path. Gives the answers of each."""
    from vllm import SamplingParams
    from vllm.lora.request import LoRARequest

    engine = open_llm(folder, speculative_config=NGRAMS, **options).llm_engine
    outputs = []

    def add(turn, number, tokens, count, path):
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        adapter = path and LoRARequest(path, number + 1, path)
        engine.add_request(f"{turn}-{number}", {"prompt_token_ids": tokens}, params, lora_request=adapter)

    for delay in range(12):
        add(delay, 0, *first)
        for _ in range(delay):
            outputs += engine.step() if engine.has_unfinished_requests() else []
        add(delay, 1, *second)
        while engine.has_unfinished_requests():
            outputs += engine.step()
    return [
        [list(each.outputs[0].token_ids) for each in outputs if each.finished and each.request_id.endswith(number)]
        for number in ("-0", "-1")
    ]


def check(judges, jobs, **options):
    answers = isolated(DEVICES[0], overlap, tiny("llama")[0], *jobs, **EAGER, **options)
    for judge, (tokens, count, _), outputs in zip(judges, jobs, answers, strict=True):
        assert outputs == outputs[:1] * 12
        judge.assert_greedy(tokens, outputs[0], count)


def test_a_request_with_one_token_left_gets_no_drafts():
    jobs = [(prompt(5), 20, None), (prompt(17), 6, None)]
    check([tiny("llama")[1]] * 2, jobs, long_prefill_token_threshold=2)


def test_a_request_that_waits_at_the_length_limit_keeps_its_slot():
    (first, of_first), (second, of_second) = mixed_adapters(tiny("llama")[1])[:2]
    left = DRAFTS + 2  # its first drafts reach the limit, so it waits to learn that they were rejected
    jobs = [(prompt(LIMIT - left), left, first), (prompt(5), 6, second)]
    check([of_first, of_second], jobs, enable_lora=True, max_loras=1)
