"""Says which versions are installed, and whether they fit together."""

import platform
from collections.abc import Iterator, Sequence
from importlib import metadata

import torch

from vllm_gaudi.cli.check.results import Result
from vllm_gaudi.device.bridge import bridge_version, old_software_warning
from vllm_gaudi.errors import StartupError
from vllm_gaudi.ops.kernels import torch_for


def check_versions() -> Iterator[Result]:
    yield Result("vllm-gaudi", "ok", f"{metadata.version('vllm-gaudi')} on Python {platform.python_version()}")

    bridge = bridge_version()
    needed = bridge and torch_for(bridge)
    if bridge is None:
        yield Result("torch", "ok", f"{torch.__version__}, without habana-torch-plugin")
    elif needed is None:
        yield Result("torch", "warn", f"{torch.__version__}, with a habana-torch-plugin we do not know: {bridge}")
    elif torch.__version__.startswith(f"{needed}."):
        yield Result("torch", "ok", f"{torch.__version__}, as habana-torch-plugin {bridge} needs")
    else:
        detail = f"{torch.__version__}, but habana-torch-plugin {bridge} needs {needed}"
        yield Result("torch", "FAIL", detail, "Restore the torch that came with the Gaudi software.")
    if bridge is not None:
        too_old = old_software_warning()
        yield Result("cache writes", "warn" if too_old else "ok", too_old or "this software makes them in place")

    try:
        from vllm_gaudi.plugin import compat

        compat.require_tested_version()
    except (ImportError, StartupError) as error:
        yield Result("vllm", "FAIL", str(error), "docs/getting-started.md shows how to install it.")
    else:
        yield _pair(compat.VERSION, compat.vllm_version.torch_releases)


def _pair(vllm: str, torch_releases: Sequence[str]) -> Result:
    detail = f"{vllm}, with transformers {metadata.version('transformers')}"
    if any(torch.__version__.startswith(f"{release}.") for release in torch_releases):
        return Result("vllm", "ok", detail)
    advice = "`make install` takes the vLLM that suits the bridge's torch."
    return Result("vllm", "warn", f"{detail}; it is tested on torch {' and '.join(torch_releases)} only", advice)
