"""The stand-in's record shows whether the device is ever left waiting for the host."""

import pytest

from tests.support.devices import load_bridge, needs_standin
from tests.support.models import tiny
from tests.support.offline import PROMPTS, open_llm
from tests.support.processes import isolated

pytestmark = needs_standin
OPTIONS = [{"temperature": 0}, {"seed": 1, "top_p": 0.9, "frequency_penalty": 1, "bad_words": ["ab"], "logprobs": 1}]


def record_decoding(folder, **options):
    from vllm import SamplingParams

    engine = open_llm(folder, enforce_eager=True, **options).llm_engine
    for number, each in enumerate(OPTIONS):
        params = SamplingParams(max_tokens=30, ignore_eos=True, **each)
        engine.add_request(str(number), {"prompt_token_ids": PROMPTS[number]}, params)
    for _ in range(5):
        engine.step()
    with load_bridge()._compile.recording() as record:
        for _ in range(20):
            outputs = engine.step()
    engine.collective_rpc("compiled")  # for the stand-in's findings
    return record.events, {output.request_id: list(output.outputs[0].token_ids[:20]) for output in outputs}


def assert_the_device_never_idles(events):
    """Each step is one upload, launches and one download; the host waits only for the step before it."""
    assert events.replace("E", "") == "UDw" * 20


def test_no_wait_separates_two_decode_steps_unless_the_delay_is_off():
    folder, env = tiny("llama")[0], {"VLLM_SKIP_WARMUP": "1"}
    events, tokens = isolated("hpu", record_decoding, folder, env=env)
    assert_the_device_never_idles(events)
    for how in ({"env": {**env, "VLLM_DELAYED_SAMPLING": "false"}}, {"env": env, "async_scheduling": False}):
        events, same_tokens = isolated("hpu", record_decoding, folder, **how)
        assert (events.count("S"), same_tokens) == (20, tokens)
        with pytest.raises(AssertionError):
            assert_the_device_never_idles(events)
