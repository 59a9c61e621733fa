"""vLLM 0.36.0."""

from collections.abc import Callable, Iterator
from typing import Any

from vllm_gaudi.plugin.compat.version import Arrival, ArrivalReader, Version


class _WorkerMethods:
    def get_kv_cache_layer_configs(self: Any) -> dict[str, Any]:
        return {name: layer.get_kv_cache_config(self.vllm_config) for name, layer in self.attention_layers.items()}


class _OutputMethods:
    def get_kv_connector_output(self) -> None:
        return None


def _arrivals(output: Any) -> Iterator[Arrival]:
    """A request that resumes arrives as a new one."""
    for new in output.scheduled_new_reqs:
        params = new.sampling_params or new.pooling_params
        prompt_length = len(new.prompt_token_ids)
        yield Arrival(new.req_id, new.prefill_token_ids, prompt_length, params, new.lora_request, new.mm_features)


class V0_36(Version):
    number = "0.36.0"
    serve_flags_module = "vllm.entrypoints.common.cli_args"
    image_cache_chooser = "vllm.multimodal.cache.factories:_get_cache_type"
    key_middleware = "vllm.entrypoints.serve.middleware.authenticate"
    admission_limit = "max_num_active_reqs"
    front_end_fields = ("stream_interval",)
    refused_fields = ("watermarking", "prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids")
    worker_methods = _WorkerMethods
    output_methods = _OutputMethods

    def asks_for_state_blocks(self, config: Any) -> bool:
        cache = config.cache_config
        defaults = [None, config.model_config.max_model_len]
        if config.model_config.is_hybrid and cache.enable_prefix_caching:
            defaults.append(cache.DEFAULT_BLOCK_SIZE if not cache.user_specified_block_size else cache.block_size)
        return cache.mamba_block_size not in defaults

    def head_sizes(self, model_config: Any) -> set[int]:
        layers = model_config.model_arch_config
        return {layers[index].head_size for index in range(layers.total_num_hidden_layers)}

    def memory_utilization(self, cache_config: Any) -> float:
        if cache_config.gpu_memory_utilization is None:
            return cache_config.DEFAULT_GPU_MEMORY_UTILIZATION
        return cache_config.gpu_memory_utilization

    def describe_latent_cache(self, block_size: int, size: int, dtype: Any) -> Any:
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_cache_interface import MLAAttentionSpec

        spec = MLAAttentionSpec(block_size=block_size, num_kv_heads=1, max_tp_shards=1, head_size=size, dtype=dtype)
        return FullAttentionManager.layer_config(spec)

    def natural_thinking_end(self, config: Any) -> list[int] | None:
        return config.reasoning_config.natural_reasoning_end_token_ids

    def hash_keys_with(self, keys: list[Any], fingerprint: int) -> list[Any]:
        return [(*key, fingerprint) for key in keys]

    def renaming_only(self, mapper: Any) -> Any:
        return mapper.get_rename_mapper()

    def made_up_prompt(self, processor: Any) -> Callable[..., Any]:
        return processor.get_dummy_inputs

    def arrival_reader(self) -> ArrivalReader:
        return _arrivals

    def output_fields(self, request_ids: list[str]) -> dict[str, Any]:
        return {}
