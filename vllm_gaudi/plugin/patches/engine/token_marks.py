"""Tells the worker, for all of a prompt that mixes tokens with embeddings, which are the tokens.

From 0.36.0 on, vLLM leaves out the part that is cached. A repetition penalty needs that too.
"""

from vllm.v1.core.sched.output import NewRequestData
from vllm.v1.request import Request

from vllm_gaudi.plugin.patches.patch import Original, patch


@patch("vllm.v1.core.sched.output:NewRequestData.from_request", on_0_26=False)
def from_request(original: Original, kind: type, request: Request, *args: object, **kwargs: object) -> NewRequestData:
    data = original(kind, request, *args, **kwargs)
    data.prompt_is_token_ids = request.prompt_is_token_ids
    return data
