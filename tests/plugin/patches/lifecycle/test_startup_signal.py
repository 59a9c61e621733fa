import pytest


def scenario():
    from vllm.v1.engine import utils

    from vllm_gaudi.plugin.patches.lifecycle import start_failure
    from vllm_gaudi.plugin.patches.patch import install

    def interrupted():
        raise KeyboardInterrupt

    utils.wait_for_engine_startup = interrupted
    install(start_failure)
    assert utils.wait_for_engine_startup.__wrapped__ is interrupted
    with pytest.raises(SystemExit) as stop:
        utils.wait_for_engine_startup()
    return stop.value.code


def test_an_interrupt_becomes_an_exit(in_vllm):
    assert in_vllm(scenario) == "Stopped during start-up."
