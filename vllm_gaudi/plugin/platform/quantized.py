"""Settles how weights and the cache are quantized, before any worker starts."""

from typing import TYPE_CHECKING

from vllm_gaudi.errors import UNQUANTIZED_CACHE, StartupError, refuse_any

if TYPE_CHECKING:
    from vllm.config import VllmConfig

FP8_CACHES = ("fp8", "fp8_e4m3", "fp8_inc")
_SAVED_MODELS = ("sharded_state", "runai_streamer_sharded", "tensorizer")  # they bypass each layer's loader


def settle_quantization(config: "VllmConfig") -> None:
    model = config.model_config
    cache = config.cache_config
    own_dtype = str(model.dtype).removeprefix("torch.")
    scheme = getattr(config.quant_config, "kv_cache_scheme", None)
    if scheme and cache.cache_dtype == "auto":  # vLLM would do this only while it builds the model
        cache.cache_dtype = "fp8"
    is_fp8 = cache.cache_dtype in FP8_CACHES
    if scheme and is_fp8 and not _is_plain_fp8(scheme):
        raise StartupError(
            f"vllm_gaudi does not support this checkpoint's kv_cache_scheme, {scheme}. It serves FP8 with static "
            f"scales per tensor or head. {UNQUANTIZED_CACHE}"
        )
    if not is_fp8 and cache.cache_dtype not in ("auto", own_dtype):
        raise StartupError(
            f"vllm_gaudi does not support a KV cache in {cache.cache_dtype} (--kv-cache-dtype). Pass fp8 or auto."
        )

    load_format = config.load_config.load_format
    asked = {
        "cache scales from the first step (--calculate-kv-scales)": is_fp8
        and getattr(cache, "calculate_kv_scales", False),
        "an FP8 cache for some layers only (--kv-cache-dtype-skip-layers)": is_fp8 and cache.kv_cache_dtype_skip_layers,
        "--quantization-config (pass --quantization fp8 to quantize at load)": model.quantization_config,
        f"quantized weights with --load-format {load_format}": model.quantization and load_format in _SAVED_MODELS,
    }
    refuse_any(asked)


def _is_plain_fp8(scheme: dict[str, object]) -> bool:
    return (
        (scheme.get("type"), scheme.get("num_bits")) == ("float", 8)
        and scheme.get("strategy") in (None, "tensor", "attn_head")
        and bool(scheme.get("symmetric", True))
        and not scheme.get("dynamic")
    )
