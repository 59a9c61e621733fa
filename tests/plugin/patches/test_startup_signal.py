import pytest


def scenario():
    from vllm.v1.engine import utils

    from vllm_gaudi.plugin.patches import startup_signal

    def interrupted():
        raise KeyboardInterrupt

    utils.wait_for_engine_startup = interrupted
    startup_signal.apply()
    startup_signal.apply()
    assert utils.wait_for_engine_startup.__wrapped__ is interrupted
    with pytest.raises(SystemExit) as stop:
        utils.wait_for_engine_startup()
    del utils.wait_for_engine_startup
    with pytest.raises(AttributeError):
        startup_signal.apply()
    return stop.value.code


def test_an_interrupt_becomes_an_exit(in_vllm):
    assert in_vllm(scenario) == "Stopped during start-up."
