"""Keeps a prompt's logprobs when two outputs that wait for the client are merged.

In both versions, with `n` above 1, a choice's first output loses them to another choice's later one. A stream with
`echo` and `logprobs` then ends in a 500.
"""

from vllm.outputs import RequestOutput

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.outputs:RequestOutput.add")
def add(original: Original, waiting: RequestOutput, next_output: RequestOutput, aggregate: bool) -> None:
    waiting.prompt_logprobs = waiting.prompt_logprobs or next_output.prompt_logprobs
    original(waiting, next_output, aggregate)
