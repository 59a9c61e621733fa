"""Refuses in the front end any request that the runner or the engine cannot honour.

Both versions let through values that would kill the engine. `Platform.validate_request` sees neither the vocabulary's
size nor the tokenized bad words, and runs after native code has read the grammar.
"""

from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.input_processor import InputProcessor

from vllm_gaudi.plugin.frontend.admission import admit, admit_for_pooling
from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.engine.input_processor:InputProcessor.process_inputs")
def process_inputs(
    original: Original,
    processor: InputProcessor,
    request_id: str,
    prompt: object,
    params: SamplingParams | PoolingParams,
    *args: object,
    **kwargs: object,
) -> EngineCoreRequest:
    def process(checked: SamplingParams | PoolingParams) -> EngineCoreRequest:
        return original(processor, request_id, prompt, checked, *args, **kwargs)

    if isinstance(params, SamplingParams):
        return admit(processor, params, process)
    return admit_for_pooling(processor, params, process)
