"""vLLM 0.36.0."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.compat.version import Arrival, ArrivalReader, Embeddings, Version

if TYPE_CHECKING:
    import torch
    from vllm.config import CacheConfig, ModelConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import WeightsMapper
    from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheLayerConfig
    from vllm.v1.outputs import ModelRunnerOutput

_LAYOUT = "LBNHC"  # a tensor for each layer, of blocks, tokens, heads and channels


def _layer_configs(config: VllmConfig, layers: Mapping[str, Attention]) -> dict[str, KVCacheLayerConfig]:
    return {name: present(layer.get_kv_cache_config(config)) for name, layer in layers.items()}


class WorkerMethods:
    vllm_config: VllmConfig
    attention_layers: Mapping[str, Attention]

    def get_kv_cache_layer_configs(self) -> dict[str, KVCacheLayerConfig]:
        return _layer_configs(self.vllm_config, self.attention_layers)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return [_LAYOUT]


def _arrivals(output: SchedulerOutput) -> Iterator[Arrival]:
    """A request that resumes arrives as a new one."""
    for new in output.scheduled_new_reqs:
        params = present(new.sampling_params or new.pooling_params)
        given = None
        if new.prompt_embeds is not None:
            given = Embeddings(new.prompt_embeds_offset, new.prompt_embeds, new.prompt_is_token_ids)
        length = given.first + len(given.values) if given else len(present(new.prompt_token_ids))
        yield Arrival(new.req_id, new.prefill_token_ids, length, params, new.lora_request, new.mm_features, given)


class ThisVersion(Version):
    torch_releases = ("2.13", "2.14")
    serve_flags_module = "vllm.entrypoints.common.cli_args"
    grouped_norm_types = ("vllm.model_executor.models.k2_horizon.K2HorizonRMSNorm",)
    image_cache_chooser = "vllm.multimodal.cache.factories:_get_cache_type"
    chat_parser = "vllm.renderers.chat_utils.content_parser"
    key_middleware = "vllm.entrypoints.serve.middleware.authenticate"
    admission_limit = "max_num_active_reqs"
    host_page_count = "num_chunks"
    gives_masks_for_all_drafts = True
    gives_videos_their_rate = True
    front_end_fields = ("stream_interval",)
    refused_fields = ("watermarking", "prompt_logprob_token_ids", "prompt_logprob_start", "trace_decode_token_ids")

    def blocks_dropped_from_hits(self, config: VllmConfig) -> int:
        return 0  # each block's hash takes in the token after it instead

    def admitted_ids(self, output: SchedulerOutput) -> list[str]:
        return [new.req_id for new in output.scheduled_new_reqs]

    def head_sizes(self, model_config: ModelConfig) -> set[int]:
        layers = model_config.model_arch_config
        return {layers[index].head_size for index in range(layers.total_num_hidden_layers)}

    def memory_utilization(self, cache_config: CacheConfig) -> float:
        if cache_config.gpu_memory_utilization is None:
            return cache_config.DEFAULT_GPU_MEMORY_UTILIZATION
        return cache_config.gpu_memory_utilization

    def describe_latent_cache(self, block_size: int, size: int, dtype: torch.dtype) -> KVCacheLayerConfig:
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
        from vllm.v1.kv_cache_interface import MLAAttentionSpec

        spec = MLAAttentionSpec(block_size=block_size, num_kv_heads=1, max_tp_shards=1, head_size=size, dtype=dtype)
        return FullAttentionManager.layer_config(spec)

    def natural_thinking_end(self, config: VllmConfig) -> list[int] | None:
        return present(config.reasoning_config).natural_reasoning_end_token_ids

    def hash_keys_with(self, keys: list[Any], fingerprint: int) -> list[object]:
        return [(*key, fingerprint) for key in keys]

    def has_keys_for_values(self, attention: torch.nn.Module, projection: str) -> bool:
        sources = getattr(attention.get_submodule(projection), "lora_packed_modules", None)
        return sources is not None and sources[1] == sources[2]

    def renaming_only(self, mapper: WeightsMapper) -> WeightsMapper:
        return mapper.get_rename_mapper()

    def made_up_prompt(self, processor: BaseMultiModalProcessor) -> Callable[..., ProcessorInputs]:
        return processor.get_dummy_inputs

    def cache_groups(self, config: VllmConfig, layers: Mapping[str, Attention]) -> list[tuple[list[str], int]]:
        from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups

        config.cache_config.kv_cache_layout = _LAYOUT  # as the engine will settle it
        try:
            groups = get_global_kv_cache_groups(config, [_layer_configs(config, layers)])
        except NotImplementedError:
            return []
        specs = (spec for group in groups for spec in group.kv_cache_specs.values())
        if any(getattr(spec, "page_size_padded", None) for spec in specs):  # one width does not divide another
            return []
        return [(group.layer_names, group.block_size) for group in groups]

    def arrival_reader(self) -> ArrivalReader:
        return _arrivals

    def new_output(self, request_ids: list[str], verified_drafts: list[int] | None) -> ModelRunnerOutput:
        from vllm.v1.outputs import ModelRunnerOutput

        return ModelRunnerOutput(
            request_ids, num_drafted_tokens_per_req=verified_drafts, num_verified_tokens_per_req=verified_drafts
        )
