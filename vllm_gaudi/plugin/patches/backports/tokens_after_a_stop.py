"""Drops the tokens that a step with drafts has given after a stop string. vLLM trims only the text."""

from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer
from vllm.v1.engine.logprobs import LogprobsProcessor

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.engine.detokenizer:BaseIncrementalDetokenizer.update")
def detokenize(
    original: Original, detokenizer: BaseIncrementalDetokenizer, tokens: list[int], ends_in_stop_token: bool
) -> str | None:
    """`tokens` is the output's own list, so all that follows sees it trimmed."""
    if len(tokens) < 2 or not detokenizer.stop:
        return original(detokenizer, tokens, ends_in_stop_token)
    for count, token in enumerate(tokens, 1):
        if stop_string := original(detokenizer, [token], ends_in_stop_token and count == len(tokens)):
            del tokens[count:]
            return stop_string
    return None


@patch("vllm.v1.engine.logprobs:LogprobsProcessor.update_from_output")
def add_logprobs(original: Original, processor: LogprobsProcessor, output: EngineCoreOutput) -> None:
    if output.new_logprobs is not None:
        output.new_logprobs = output.new_logprobs.slice_request(0, len(output.new_token_ids))
    original(processor, output)
