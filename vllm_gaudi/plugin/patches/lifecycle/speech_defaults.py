"""Gives a speech model fewer sequences by default, and steps that hold a clip however few those are.

Each sequence keeps its clip's keys and values, which in Whisper large take 246 MB.
"""

from vllm.config import ModelConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.speech import transcribes

_ON_A_CARD = 64
_ON_THE_CPU = 8
_CLIPS_A_STEP = 2


@patch("vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args")
def set_defaults(original: Original, flags: EngineArgs, usage: object, model: ModelConfig, *args: object) -> None:
    from vllm.platforms import current_platform

    if transcribes(model):
        rows = _ON_THE_CPU if current_platform.device_type == "cpu" else _ON_A_CARD
        flags.max_num_seqs = flags.max_num_seqs or rows
        clips = _CLIPS_A_STEP * model.hf_config.max_source_positions  # vLLM counts their states as tokens
        flags.max_num_batched_tokens = flags.max_num_batched_tokens or max(clips, flags.max_num_seqs)
    original(flags, usage, model, *args)
