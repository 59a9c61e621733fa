from types import SimpleNamespace

import pytest


def scenario():
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.input_processor import InputProcessor

    from vllm_gaudi.plugin.patches import request_check

    def passes_through(self, name, request, params):
        return request

    InputProcessor.process_inputs = passes_through
    request_check.apply()
    request_check.apply()
    assert InputProcessor.process_inputs.__wrapped__ is passes_through

    processor = SimpleNamespace(model_config=SimpleNamespace(get_vocab_size=lambda: 10))
    request = SimpleNamespace(resumable=False, prompt_token_ids=[9], sampling_params=SamplingParams())
    assert InputProcessor.process_inputs(processor, "id", request, request.sampling_params) is request
    request.prompt_token_ids = [10]
    with pytest.raises(VLLMValidationError, match="vocabulary"):
        InputProcessor.process_inputs(processor, "id", request, request.sampling_params)

    del InputProcessor.process_inputs
    with pytest.raises(AttributeError):
        request_check.apply()
    return True


def test_requests_are_checked_once(in_vllm):
    assert in_vllm(scenario)
