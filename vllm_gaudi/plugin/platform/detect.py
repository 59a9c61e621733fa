"""Says whether this plugin takes the machine. vLLM swallows errors raised here, so nothing is validated yet."""

import importlib.metadata
import importlib.util
import os
import sys

import vllm.envs
import vllm.platforms


def should_serve() -> bool:
    if importlib.util.find_spec("habana_frameworks") is not None:
        return True
    # The flag is parsed only after the platform is chosen, and by the platform.
    arguments = " ".join(sys.argv[1:]).replace("--device=", "--device ")
    if "--device hpu" in arguments or "--device cpu" in arguments:
        return True
    return os.environ.get("VLLM_GAUDI_DEVICE", "").strip(" '\"").lower() not in ("", "auto") or not _other_accelerator()


def _other_accelerator() -> bool:
    probes = [probe for name, probe in vllm.platforms.builtin_platform_plugins.items() if name != "cpu"]
    allowed = vllm.envs.VLLM_PLUGINS
    for entry in importlib.metadata.entry_points(group="vllm.platform_plugins"):
        if entry.module != "vllm_gaudi" and (allowed is None or entry.name in allowed):
            probes.append(lambda entry=entry: entry.load()())  # type: ignore[misc]
    for probe in probes:
        try:
            if probe():
                return True
        except Exception:  # vLLM, too, takes a failing probe for a no
            continue
    return False


def is_serving() -> bool:
    return type(vllm.platforms.current_platform).__module__.startswith("vllm_gaudi.")
