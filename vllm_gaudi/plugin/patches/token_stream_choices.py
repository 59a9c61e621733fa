"""Streams several choices on /inference/v1/generate.

Target: `ServingTokens.serve_tokens_stream_generator`.
Reason: it counts the choices in the first output, and fails with a 500 on one that gets its first token later.
Versions: 0.26.0. 0.35.0 takes the count from the request.
Remove when: 0.26.0 is no longer supported.
"""

import contextlib
import copy
import functools
from collections.abc import AsyncGenerator
from typing import Any

from vllm.entrypoints.scale_out.token_in_token_out.serving import ServingTokens
from vllm.outputs import CompletionOutput

from vllm_gaudi.plugin.compat import installed


def apply() -> None:
    original = vars(ServingTokens)["serve_tokens_stream_generator"]
    if not installed.token_route_miscounts_choices or getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def stream(self: Any, request: Any, results: AsyncGenerator[Any, None], *args: Any, **kwargs: Any) -> Any:
        return original(self, request, _after_every_choice(request.sampling_params.n, results), *args, **kwargs)

    stream.gaudi_patch = True  # type: ignore[attr-defined]
    ServingTokens.serve_tokens_stream_generator = stream


async def _after_every_choice(choices: int, results: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    """Opens with an output that has each choice and no token, of which the client sees nothing."""
    is_first = True
    async with contextlib.aclosing(results):
        async for result in results:
            if is_first:
                is_first = False
                opening = copy.copy(result)
                opening.outputs = [CompletionOutput(index, "", [], None, None) for index in range(choices)]
                yield opening
            yield result
