"""Checks the parameters of a beam search, which never pass through `process_inputs`.

Target: `beam_search` of the online and the offline mixin, `get_beam_search_score`, and
    `CompletionRequest.to_beam_search_params`.
Reason: a huge `length_penalty`, a beam of length zero, or `echo` with `logprobs` gets a 500. Offline, the search
    compiles its grammar in the caller's process.
Versions: 0.26.0, 0.35.0.
Remove when: vLLM validates BeamSearchParams through the platform.
"""

import copy
import functools
from typing import Any

from vllm.entrypoints.generate.beam_search import utils
from vllm.entrypoints.generate.beam_search.offline import BeamSearchOfflineMixin
from vllm.entrypoints.generate.beam_search.online import BeamSearchOnlineMixin
from vllm.entrypoints.openai.completion.protocol import CompletionRequest

from vllm_gaudi.plugin.frontend.grammar_trial import trials_of
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.frontend.request_options import validate_beams


def apply() -> None:
    original_online = vars(BeamSearchOnlineMixin)["beam_search"]
    original_offline = vars(BeamSearchOfflineMixin)["beam_search"]
    original_score = utils.get_beam_search_score
    original_params = CompletionRequest.to_beam_search_params
    if getattr(original_online, "gaudi_patch", False):
        return

    @functools.wraps(original_online)
    def online(self: Any, prompt: Any, request_id: str, params: Any, *args: Any, **kwargs: Any) -> Any:
        validate_beams(params)
        return original_online(self, prompt, request_id, params, *args, **kwargs)

    @functools.wraps(original_offline)
    def offline(self: Any, prompts: Any, params: Any, *args: Any, **kwargs: Any) -> Any:
        validate_beams(params)
        if params.structured_outputs is not None:
            params = copy.copy(params)
            tried = trials_of(self.llm_engine.input_processor).check(params.structured_outputs)
            params.structured_outputs = copy.copy(tried)
        return original_offline(self, prompts, params, *args, **kwargs)

    @functools.wraps(original_score)
    def score(beam: Any, cumulative_logprob: float, *args: Any, **kwargs: Any) -> float:
        try:
            return original_score(beam, cumulative_logprob, *args, **kwargs)
        except ZeroDivisionError:  # a prompt of EOS alone, answered by EOS
            return cumulative_logprob

    @functools.wraps(original_params)
    def to_beam_search_params(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.echo and self.logprobs is not None:
            raise refusal("echo", "cannot be used with logprobs in a beam search, which does not score the prompt")
        return original_params(self, *args, **kwargs)

    online.gaudi_patch = True  # type: ignore[attr-defined]
    BeamSearchOnlineMixin.beam_search = online
    BeamSearchOfflineMixin.beam_search = offline
    utils.get_beam_search_score = score
    CompletionRequest.to_beam_search_params = to_beam_search_params
