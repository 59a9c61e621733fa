"""Refuses in the front end any request that the runner or the engine cannot honour.

Target: `InputProcessor.process_inputs`.
Reason: `Platform.validate_request` sees neither the vocabulary's size nor the tokenized bad words, and runs after
    native code has read the grammar. vLLM lets through values that would kill the engine.
Versions: 0.26.0, 0.35.0.
Remove when: that hook runs both before vLLM's validation and on the final sampling parameters.
"""

import functools
from typing import Any

from vllm.sampling_params import SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

from vllm_gaudi.plugin.frontend.admission import admit, admit_for_pooling


def apply() -> None:
    original = InputProcessor.process_inputs
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def process_inputs(self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        def process(checked: Any) -> Any:
            return original(self, request_id, prompt, checked, *args, **kwargs)

        return (admit if isinstance(params, SamplingParams) else admit_for_pooling)(self, params, process)

    process_inputs.gaudi_patch = True  # type: ignore[attr-defined]
    InputProcessor.process_inputs = process_inputs
