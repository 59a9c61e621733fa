"""Refuses in the front end any request that the runner cannot honour.

Target: `InputProcessor.process_inputs`.
Reason: `Platform.validate_request` sees neither the vocabulary's size nor the tokenized bad words, and vLLM lets
    through token ids that would kill the engine.
Versions: 0.26.0, 0.35.0.
Remove when: that hook is given the model's config and the final sampling parameters.
"""

import functools
from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine.input_processor import InputProcessor

from vllm_gaudi.plugin.frontend.request_options import validate, validate_text


def apply() -> None:
    original = InputProcessor.process_inputs
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def process_inputs(self: Any, request_id: str, prompt: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        validate_text(params)
        request = original(self, request_id, prompt, params, *args, **kwargs)
        if request.resumable:
            raise VLLMValidationError("Streaming input is not supported by vllm_gaudi.")
        if request.prompt_token_ids is None:
            raise VLLMValidationError("prompt_embeds is not supported by vllm_gaudi.", parameter="prompt_embeds")
        validate(request.prompt_token_ids, request.sampling_params, self.model_config.get_vocab_size())
        return request

    process_inputs.gaudi_patch = True  # type: ignore[attr-defined]
    InputProcessor.process_inputs = process_inputs
