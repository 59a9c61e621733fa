"""Has every start go through `platform.review`. Both versions stop at the first obstacle."""

import copy
from argparse import Namespace

import vllm.envs
from vllm.config import ModelConfig, VllmConfig
from vllm.engine.arg_utils import EngineArgs

from vllm_gaudi.log import logger
from vllm_gaudi.plugin.patches.patch import Original, patch
from vllm_gaudi.plugin.platform.environment import say_what_runs
from vllm_gaudi.plugin.platform.review.command import obstacles_of_command
from vllm_gaudi.plugin.platform.review.engine import reviewed_config
from vllm_gaudi.plugin.platform.review.inc import asks_for_inc
from vllm_gaudi.plugin.platform.review.notes import notes_on
from vllm_gaudi.plugin.platform.review.obstacles import Refused
from vllm_gaudi.plugin.platform.review.whole import review_all


@patch("vllm.entrypoints.cli.serve:ServeSubcommand.validate", if_imported=True)
def validate_flags(original: Original, command: object, args: Namespace) -> None:
    """If these flags pass, the engine's are reviewed as its config is built."""
    try:
        # vLLM would look for the Rust front end's binary before any config is built.
        if obstacles_of_command(args) or vllm.envs.VLLM_USE_RUST_FRONTEND:
            args.model = args.model_tag or args.model
            raise Refused(*review_all(args).obstacles)
        original(command, args)
    except (TypeError, ValueError) as error:
        logger.error("%s", error)
        raise SystemExit(1) from None


@patch("vllm.engine.arg_utils:EngineArgs.create_engine_config")
def create_engine_config(original: Original, flags: EngineArgs, *args: object, **kwargs: object) -> VllmConfig:
    as_typed = copy.copy(flags)
    config = None
    try:
        config = reviewed_config(flags, lambda attempt: original(attempt, *args, **kwargs))
        say_what_runs(config.device_config.device_type)
    finally:
        if notes := notes_on(as_typed, config):
            logger.warning("%s", "\n- ".join(("Ignored or changed:", *notes)))
    return config


@patch("vllm.engine.arg_utils:EngineArgs.create_model_config")
def create_model_config(original: Original, flags: EngineArgs) -> ModelConfig:
    """What Intel's plugin would quantize is rounded to FP8 at load, unless the checkpoint has a method of its own."""
    if not asks_for_inc(flags):
        return original(flags)
    flags.quantization = None
    model: ModelConfig = original(flags)
    if model.quantization:
        return model
    flags.quantization = "fp8"
    return original(flags)
