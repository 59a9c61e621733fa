"""Defines what every head that samples is told at start-up."""

from vllm.config import VllmConfig

from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.sampling.config import SamplerConfig


def sampler_config(config: VllmConfig) -> SamplerConfig:
    model = config.model_config
    vocabulary = model.get_vocab_size()
    reasoning = config.reasoning_config if config.reasoning_config and config.reasoning_config.enabled else None
    ends = (reasoning.reasoning_end_token_ids, vllm_version.natural_thinking_end(config)) if reasoning else ()
    return SamplerConfig(
        vocabulary=vocabulary,
        max_logprobs=vocabulary if model.max_logprobs < 0 else min(model.max_logprobs, vocabulary),
        processed=model.logprobs_mode.startswith("processed"),
        normalize=model.logprobs_mode.endswith("logprobs"),
        seed=(model.seed or 0) + (config.parallel_config.data_parallel_index << 64),  # replicas must not draw alike
        thinking_start=tuple(present(reasoning.reasoning_start_token_ids)) if reasoning else (),
        thinking_ends=tuple(dict.fromkeys(tuple(end) for end in ends if end)),
    )
