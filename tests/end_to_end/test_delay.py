"""The stand-in's record shows whether the device is ever left waiting for the host."""

import pytest

from tests.support import recording
from tests.support.devices import needs_standin
from tests.support.models import tiny
from tests.support.processes import isolated

pytestmark = needs_standin
OPTIONS = [{"temperature": 0}, {"seed": 1, "top_p": 0.9, "frequency_penalty": 1, "bad_words": ["ab"], "logprobs": 1}]


def record_decoding(folder, **options):
    return recording.record_decoding(folder, OPTIONS, max_tokens=30, steps=20, enforce_eager=True, **options)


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
