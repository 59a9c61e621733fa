"""Lists the names of the methods that are served. This module is light, since every process imports it."""

from contextvars import ContextVar
from typing import Any

from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from vllm_gaudi.errors import StartupError

AWQ_NAMES = ("auto_awq", "awq", "awq_marlin")
GPTQ_NAMES = ("auto_gptq", "gptq", "gptq_marlin")
AUTO_ROUND = "auto-round"  # vLLM would rename it to inc, by which Intel's plugin means another thing
_SERVED = ("fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "gpt_oss_mxfp4", AUTO_ROUND, *AWQ_NAMES, *GPTQ_NAMES)
IS_LEFT_OUT = ContextVar("IS_LEFT_OUT", default=False)  # whether the layers that are built now will never run
_INTEL_NAMES = {"awq_hpu": "awq", "gptq_hpu": "gptq"}
_ADVICE = (
    "Use a checkpoint in FP8, int8, AWQ, GPTQ or W4A16 (docs/quantization.md has the formats), or a 16-bit one with "
    "--quantization fp8."
)


def unserved(what: str) -> StartupError:
    return StartupError(f"vllm_gaudi does not support {what}. {_ADVICE}")


def require_served(method: str) -> None:
    if method in _INTEL_NAMES:  # with the right checkpoint it has been renamed by now
        raise StartupError(
            f"--quantization {method} needs a checkpoint whose config.json names the method {_INTEL_NAMES[method]}. "
            f"If a file of its own does, pass --quantization {_INTEL_NAMES[method]}."
        )
    if method not in _SERVED:
        raise unserved(f"the quantization method {method}")


class _IntelNames(QuantizationConfig):
    """This config is never built. It only renames the method, before vLLM compares the flag with the checkpoint."""

    @classmethod
    def override_quantization_method(  # type: ignore[override]
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: object = None
    ) -> str | None:
        stored = hf_quant_cfg.get("quant_method", "")
        if stored == AUTO_ROUND and user_quant in (None, AUTO_ROUND):
            return AUTO_ROUND
        method = _INTEL_NAMES.get(user_quant or stored)
        return f"auto_{method}" if method and stored in (method, f"{method}_hpu") else None


def register_intel_names() -> None:
    for name in (*_INTEL_NAMES, AUTO_ROUND):
        register_quantization_config(name)(_IntelNames)
