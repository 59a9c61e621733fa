"""Puts the check of request bodies in front of every route.

Target: `vllm.entrypoints.serve.register_vllm_serve_api_routers`, which every way of building the app calls.
Reason: vLLM reads a body of any size and depth, and answers a lone surrogate with a 500 on many routes.
Versions: 0.26.0, 0.35.0.
Remove when: a platform can add middleware without a flag.
"""

import functools
from typing import Any

from vllm.entrypoints import serve

from vllm_gaudi.plugin.frontend.body_check import BodyCheck


def apply() -> None:
    original = serve.register_vllm_serve_api_routers
    if getattr(original, "gaudi_patch", False):
        return

    @functools.wraps(original)
    def register_vllm_serve_api_routers(app: Any) -> None:
        app.add_middleware(BodyCheck)  # the first one added runs last, so after authentication
        original(app)

    register_vllm_serve_api_routers.gaudi_patch = True  # type: ignore[attr-defined]
    serve.register_vllm_serve_api_routers = register_vllm_serve_api_routers
