"""Every difference between the supported vLLM versions. No other module looks at the version."""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm.version import __version__

from vllm_gaudi.errors import StartupError

TESTED = ("0.26.0", "0.35.0")
VERSION = __version__.partition("+")[0]
_OLD = VERSION == "0.26.0"

# 0.26.0 has two formats for the scheduler's output and picks one by model; the newer one needs Triton there.
REQUIRED_ENVIRONMENT = {"VLLM_USE_V2_MODEL_RUNNER": "0"} if _OLD else {}
HAS_COMPILED_RANK_COUNT = _OLD
HAS_ONE_GRAMMAR_BACKEND = _OLD  # see `grammar_backends`
COUNTS_TOKENS_TO_DISCARD = _OLD  # see `cache_reset`
MESSAGES_ROUTE_HIDES_REFUSALS = _OLD  # see `messages_errors`
KEEPS_ATTENTION_APART = _OLD  # see `transformers_backend`

# Fields of SamplingParams that only one version has; see `request_options`.
FRONT_END_FIELDS = () if _OLD else ("stream_interval",)
REFUSED_FIELDS = (
    () if _OLD else ("watermarking", "prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids")
)


def require_tested_version() -> None:
    if VERSION not in TESTED:
        raise StartupError(
            f"vllm_gaudi is tested with vLLM {' and '.join(TESTED)}, but {__version__} is installed. vLLM's worker "
            f"interface changes between releases, so install one of those; `make install` builds {TESTED[0]}."
        )


def versioned_features(config: Any) -> dict[str, Any]:
    """Unsupported features whose place in the config depends on the version, and whether each is asked for."""
    routed = "returning routed experts (--enable-return-routed-experts)"
    if _OLD:
        return {routed: config.model_config.enable_return_routed_experts}
    return {
        routed: config.aux_output_config.enabled,
        "watermarking (--watermark-config)": config.watermark_config,
        "engram layers": config.engram_config,
        "returning sampling masks (--return-sampling-mask)": config.model_config.return_sampling_mask,
        "trace replay (--enable-trace-replay)": config.model_config.enable_trace_replay,
    }


class Arrival(NamedTuple):
    """A request that starts or resumes. One that resumes may come without its prompt's length and options."""

    id: str
    tokens: Sequence[int]
    prompt_length: int | None
    params: Any


def arrivals(output: Any) -> Iterator[Arrival]:
    for new in output.scheduled_new_reqs:
        tokens = new.prompt_token_ids if _OLD else new.prefill_token_ids
        yield Arrival(new.req_id, tokens, len(new.prompt_token_ids), new.sampling_params)
    if _OLD:
        cached = output.scheduled_cached_reqs
        for name in sorted(cached.resumed_req_ids):  # every rank must admit in the same order
            yield Arrival(name, cached.all_token_ids[name], None, None)


def output_index(ids: list[str]) -> dict[str, Any]:
    """What a ModelRunnerOutput needs beside `req_ids`."""
    return {"req_id_to_index": dict(zip(ids, range(len(ids)), strict=True))} if _OLD else {}


def memory_utilization(cache_config: Any) -> float:
    if _OLD or cache_config.gpu_memory_utilization is not None:
        return cache_config.gpu_memory_utilization
    return cache_config.DEFAULT_GPU_MEMORY_UTILIZATION


def cache_description(layer: Any, config: Any) -> Any:
    return layer.get_kv_cache_spec(config) if _OLD else layer.get_kv_cache_config(config)


def add_serve_flags(parser: Any) -> Any:
    return importlib.import_module(f"vllm.entrypoints.{'openai' if _OLD else 'common'}.cli_args").make_arg_parser(
        parser
    )


class VersionedWorker:
    """Worker methods that one version calls under its own name."""

    def describe_caches(self) -> dict[str, Any]:
        raise NotImplementedError

    def get_kv_cache_spec(self) -> dict[str, Any]:
        return self.describe_caches()

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self.describe_caches()


class VersionedOutput:
    """Methods that only 0.35.0 asks of a delayed output."""

    def get_kv_connector_output(self) -> None:
        return None
