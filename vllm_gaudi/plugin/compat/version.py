"""Defines every difference between the supported vLLM versions, as the questions that each version's module answers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

if TYPE_CHECKING:
    import torch
    from vllm.config import CacheConfig, ModelConfig, VllmConfig
    from vllm.lora.request import LoRARequest
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models.utils import WeightsMapper
    from vllm.multimodal.inputs import MultiModalFeatureSpec
    from vllm.multimodal.processing import BaseMultiModalProcessor, ProcessorInputs
    from vllm.pooling_params import PoolingParams
    from vllm.sampling_params import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.outputs import ModelRunnerOutput


class Embeddings(NamedTuple):
    """They stand for a prompt's tokens from the `first` on, but for those that are marked as tokens."""

    first: int
    values: torch.Tensor
    is_token: Sequence[bool] | None  # for the whole prompt


class Arrival(NamedTuple):
    """It is a request that starts or resumes."""

    request_id: str
    token_ids: Sequence[int]
    prompt_length: int
    params: SamplingParams | PoolingParams  # for sampling or for pooling
    lora_request: LoRARequest | None
    mm_features: Sequence[MultiModalFeatureSpec]
    embeddings: Embeddings | None = None


ArrivalReader = Callable[["SchedulerOutput"], Iterator[Arrival]]


class Version(ABC):
    """A module for a version imports nothing of vLLM's at its top, since it is imported beside the other versions."""

    torch_releases: ClassVar[tuple[str, ...]]  # those on which the tests have passed
    required_environment: ClassVar[Mapping[str, str]] = {}
    serve_flags_module: ClassVar[str]  # has `make_arg_parser` and `validate_parsed_serve_args`
    own_rotary_types: ClassVar[tuple[str, ...]] = ()  # see `adopt.norm_and_rotary`
    grouped_norm_types: ClassVar[tuple[str, ...]] = ()  # the same
    keeps_attention_apart: ClassVar[bool] = False  # see `adopt.transformers_backend`

    gives_videos_their_rate: ClassVar[bool] = False  # where positions follow time, or takes each for 24 frames a second
    gives_masks_for_all_drafts: ClassVar[bool] = False  # in a grammar's bitmask, or only for those that are scheduled

    # Where the targets of patches and rules are.
    image_cache_chooser: ClassVar[str]
    chat_parser: ClassVar[str]  # the module that loads a chat's prompt embeddings
    key_middleware: ClassVar[str]  # the module of `AuthenticationMiddleware`
    admission_limit: ClassVar[str]  # the scheduler's bound on running requests
    host_page_count: ClassVar[str]  # that attribute of `CPUOffloadingSpec`

    # Fields of SamplingParams that not every version has; see `frontend.request_options`.
    front_end_fields: ClassVar[tuple[str, ...]] = ()
    refused_fields: ClassVar[tuple[str, ...]] = ()

    @abstractmethod
    def blocks_dropped_from_hits(self, config: VllmConfig) -> int:
        """Says how many of the last blocks that match a request are computed again, for the sake of a drafter."""

    @abstractmethod
    def admitted_ids(self, output: SchedulerOutput) -> list[str]:
        """Gives the requests that start or resume in this step."""

    @abstractmethod
    def head_sizes(self, model_config: ModelConfig) -> set[int]:
        """Gives the head sizes of all layers."""

    @abstractmethod
    def memory_utilization(self, cache_config: CacheConfig) -> float: ...

    @abstractmethod
    def describe_latent_cache(self, block_size: int, size: int, dtype: torch.dtype) -> object:
        """Gives what the cache planner wants to know of a layer that stores one vector a token."""

    @abstractmethod
    def natural_thinking_end(self, config: VllmConfig) -> list[int] | None:
        """Gives the tokens with which the model ends its reasoning. A budget may force others."""

    @abstractmethod
    def hash_keys_with(self, keys: list[object], fingerprint: int) -> list[object]:
        """Gives a request's keys for its adapter, in a form that the cache's events can still publish."""

    @abstractmethod
    def has_keys_for_values(self, attention: torch.nn.Module, projection: str) -> bool:
        """Says whether the keys' weights serve as the values' too, in that fused projection of the module."""

    @abstractmethod
    def renaming_only(self, mapper: WeightsMapper) -> WeightsMapper:
        """Gives a model's mapper of checkpoint names, without its fusing of projections."""

    @abstractmethod
    def made_up_prompt(self, processor: BaseMultiModalProcessor) -> Callable[..., ProcessorInputs]:
        """Takes a length, counts and options by modality, and gives the processor's inputs."""

    @abstractmethod
    def cache_groups(self, config: VllmConfig, layers: Mapping[str, Attention]) -> list[tuple[list[str], int]]:
        """Gives the groups that the engine will plan, as the layers' names and the tokens in a page.

        There are none if our pool cannot hold them.
        """

    @abstractmethod
    def new_output(self, request_ids: list[str], verified_drafts: list[int] | None) -> ModelRunnerOutput:
        """Gives an output that has these values in the fields that this version has for them."""

    @abstractmethod
    def arrival_reader(self) -> ArrivalReader:
        """It must be given every scheduler output, in order."""
