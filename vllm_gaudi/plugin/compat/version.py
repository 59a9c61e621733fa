"""Every difference between the supported vLLM versions, as the questions that each version's module answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple


class Arrival(NamedTuple):
    """A request that starts or resumes."""

    request_id: str
    token_ids: Sequence[int]
    prompt_length: int
    params: Any  # for sampling or for pooling
    lora_request: Any
    mm_features: Sequence[Any]


ArrivalReader = Callable[[Any], Iterator[Arrival]]


class Version(ABC):
    """A module for a version imports nothing of vLLM's at its top, since it is imported beside the other versions."""

    number: ClassVar[str]
    required_environment: ClassVar[Mapping[str, str]] = {}
    serve_flags_module: ClassVar[str]  # has `make_arg_parser` and `validate_parsed_serve_args`
    own_rotary_types: ClassVar[tuple[str, ...]] = ()  # see `adopt.norm_and_rotary`
    types_with_attention_apart: ClassVar[tuple[str, ...]] = ()  # see `adopt.transformers_backend`

    serves_speculation: ClassVar[bool] = False  # it rests on how far the scheduler runs ahead, and on its patches

    # Where the targets of patches and rules are.
    image_cache_chooser: ClassVar[str]
    key_middleware: ClassVar[str]  # the module of `AuthenticationMiddleware`
    admission_limit: ClassVar[str]  # the scheduler's bound on running requests

    # Fields of SamplingParams that not every version has; see `frontend.request_options`.
    front_end_fields: ClassVar[tuple[str, ...]] = ()
    refused_fields: ClassVar[tuple[str, ...]] = ()

    # Methods that only this version calls, to be mixed into our worker and our delayed output.
    worker_methods: ClassVar[Any]
    output_methods: ClassVar[Any]

    @abstractmethod
    def asks_for_state_blocks(self, config: Any) -> bool:
        """Whether `mamba_block_size` is the user's, and not one of vLLM's defaults."""

    @abstractmethod
    def head_sizes(self, model_config: Any) -> set[int]:
        """Those of all layers."""

    @abstractmethod
    def memory_utilization(self, cache_config: Any) -> float: ...

    @abstractmethod
    def describe_latent_cache(self, block_size: int, size: int, dtype: Any) -> Any:
        """What the cache planner wants to know of a layer that stores one vector a token."""

    @abstractmethod
    def natural_thinking_end(self, config: Any) -> list[int] | None:
        """The tokens with which the model ends its reasoning. A budget may force others."""

    @abstractmethod
    def hash_keys_with(self, keys: list[Any], fingerprint: int) -> list[Any]:
        """A request's keys for its adapter, in a form that the cache's events can still publish."""

    @abstractmethod
    def renaming_only(self, mapper: Any) -> Any:
        """A model's mapper of checkpoint names, without its fusing of projections."""

    @abstractmethod
    def made_up_prompt(self, processor: Any) -> Callable[..., Any]:
        """Takes a length, counts and options by modality, and gives the processor's inputs."""

    def cache_groups(self, config: Any, layers: Mapping[str, Any]) -> list[tuple[list[str], int]]:
        """Those that the engine will plan: the layers' names, and the tokens in a page. Empty if we cannot follow."""
        return []

    @abstractmethod
    def arrival_reader(self) -> ArrivalReader:
        """It must be given every scheduler output, in order."""

    @abstractmethod
    def output_fields(self, request_ids: list[str]) -> dict[str, Any]:
        """What a ModelRunnerOutput needs beside `req_ids`."""
