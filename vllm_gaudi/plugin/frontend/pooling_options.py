"""Checks vLLM's PoolingParams. The pooler runs in the engine, where a bad value would end every request."""

from vllm.config import ModelConfig
from vllm.pooling_params import PoolingParams

from vllm_gaudi.plugin.frontend.refusal import refusal

TOKEN_TASKS = ("token_embed", "token_classify")
SECOND_TEXT = "compressed_token_type_ids"  # in `extra_kwargs`


def second_text_of(params: PoolingParams) -> slice:
    """Gives the positions of a pair's tokens of type 1. vLLM 0.26.0 names the first, and 0.36.0 also their end."""
    given = (params.extra_kwargs or {}).get(SECOND_TEXT, (0, 0))
    bounds = given if isinstance(given, list | tuple) else [given]
    if len(bounds) not in (1, 2) or any(type(bound) is not int or bound < 0 for bound in bounds):
        raise refusal(SECOND_TEXT, "must be a position in the prompt, or two")
    return slice(*bounds) if len(bounds) == 2 else slice(bounds[0], None)


def validate_pooling(params: PoolingParams, model_config: ModelConfig) -> None:
    if params.late_interaction_params is not None:
        raise refusal("late-interaction scoring", "is not supported by vllm_gaudi")
    if params.task in TOKEN_TASKS and not params.skip_reading_prefix_cache:
        raise refusal("skip_reading_prefix_cache", f"cannot be off for {params.task}: cached tokens have no states")
    second_text_of(params)
    width = model_config.get_hidden_size()
    if not all(0 <= column < width for column in params.returned_token_ids or ()):
        raise refusal("returned_token_ids", f"must lie within 0 to {width - 1}")
