"""vLLM 0.26.0."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar, cast

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.compat.version import Arrival, ArrivalReader, Embeddings, Version

if TYPE_CHECKING:
    import torch
    from vllm.config import CacheConfig, ModelConfig, VllmConfig
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import WeightsMapper
    from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheSpec
    from vllm.v1.outputs import ModelRunnerOutput


def _layer_specs(config: VllmConfig, layers: Mapping[str, Attention]) -> dict[str, KVCacheSpec]:
    return {name: cast("KVCacheSpec", layer.get_kv_cache_spec(config)) for name, layer in layers.items()}


class WorkerMethods:
    vllm_config: VllmConfig
    attention_layers: Mapping[str, Attention]

    def get_kv_cache_spec(self) -> dict[str, KVCacheSpec]:
        return _layer_specs(self.vllm_config, self.attention_layers)


class _Arrivals:
    """A request resumes with its tokens alone, so the rest is kept until it finishes."""

    def __init__(self) -> None:
        self.unfinished: dict[str, Arrival] = {}

    def __call__(self, output: SchedulerOutput) -> Iterator[Arrival]:
        for request_id in output.finished_req_ids:
            self.unfinished.pop(request_id, None)
        for new in output.scheduled_new_reqs:
            params = present(new.sampling_params or new.pooling_params)
            given = None if new.prompt_embeds is None else Embeddings(0, new.prompt_embeds, new.prompt_is_token_ids)
            prompt = new.prompt_token_ids or [0] * len(present(given).values)
            arrival = Arrival(new.req_id, prompt, len(prompt), params, new.lora_request, new.mm_features, given)
            self.unfinished[new.req_id] = arrival._replace(token_ids=())
            yield arrival
        cached = output.scheduled_cached_reqs
        for request_id in sorted(cached.resumed_req_ids):  # every rank must admit in the same order
            yield self.unfinished[request_id]._replace(token_ids=cached.all_token_ids[request_id])


class ThisVersion(Version):
    torch_releases = ("2.11",)
    # It has two formats for the scheduler's output and picks one by model. The newer one needs Triton.
    required_environment: ClassVar[Mapping[str, str]] = {"VLLM_USE_V2_MODEL_RUNNER": "0"}
    serve_flags_module = "vllm.entrypoints.openai.cli_args"
    image_cache_chooser = "vllm.multimodal.registry:MultiModalRegistry._get_cache_type"
    chat_parser = "vllm.entrypoints.chat_utils"
    key_middleware = "vllm.entrypoints.serve.utils.server_utils"
    admission_limit = "max_num_running_reqs"
    host_page_count = "num_blocks"
    own_rotary_types = (
        "vllm.model_executor.layers.rotary_embedding.telechat3_scaling_rope.TeleChat3RoPEScaledRotaryEmbedding",
    )
    keeps_attention_apart = True

    def blocks_dropped_from_hits(self, config: VllmConfig) -> int:
        return int(config.speculative_config is not None and config.speculative_config.use_eagle())

    def admitted_ids(self, output: SchedulerOutput) -> list[str]:
        return [
            *sorted(output.scheduled_cached_reqs.resumed_req_ids),
            *(new.req_id for new in output.scheduled_new_reqs),
        ]

    def head_sizes(self, model_config: ModelConfig) -> set[int]:
        sizes = (getattr(model_config.hf_text_config, name, None) for name in ("head_dim", "global_head_dim"))
        return {size for size in sizes if size}

    def memory_utilization(self, cache_config: CacheConfig) -> float:
        return cache_config.gpu_memory_utilization

    def describe_latent_cache(self, block_size: int, size: int, dtype: torch.dtype) -> object:
        from vllm.v1.kv_cache_interface import MLAAttentionSpec

        return MLAAttentionSpec(block_size=block_size, num_kv_heads=1, head_size=size, dtype=dtype)

    def natural_thinking_end(self, config: VllmConfig) -> list[int] | None:
        from vllm.config import ReasoningConfig

        parser = present(config.reasoning_config).reasoning_parser
        if not parser:
            return None
        of_parser = ReasoningConfig(reasoning_parser=parser)
        of_parser.initialize_token_ids(config.model_config)
        return of_parser.reasoning_end_token_ids

    def hash_keys_with(self, keys: list[object], fingerprint: int) -> list[object]:
        return [*keys, fingerprint]

    def has_keys_for_values(self, attention: torch.nn.Module, projection: str) -> bool:
        return bool(getattr(attention, "use_k_eq_v", False))

    def renaming_only(self, mapper: WeightsMapper) -> WeightsMapper:
        return mapper.get_unstacked_mapper()

    def made_up_prompt(self, processor: BaseMultiModalProcessor) -> Callable[..., ProcessorInputs]:
        return processor.dummy_inputs.get_dummy_processor_inputs

    def cache_groups(self, config: VllmConfig, layers: Mapping[str, Attention]) -> list[tuple[list[str], int]]:
        from vllm.v1.core.kv_cache_utils import get_kv_cache_groups

        try:
            groups = get_kv_cache_groups(config, _layer_specs(config, layers))
        except NotImplementedError:  # one layer's width does not divide another's
            return []
        return [(group.layer_names, group.kv_cache_spec.block_size) for group in groups]

    def arrival_reader(self) -> ArrivalReader:
        return _Arrivals()

    def new_output(self, request_ids: list[str], verified_drafts: list[int] | None) -> ModelRunnerOutput:
        from vllm.v1.outputs import ModelRunnerOutput

        output = ModelRunnerOutput(request_ids, dict(zip(request_ids, range(len(request_ids)), strict=True)))
        vars(output)["verified_drafts"] = verified_drafts  # for the scheduler's rule `DraftCounts`
        return output
