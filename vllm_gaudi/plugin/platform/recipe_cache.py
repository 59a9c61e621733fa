"""Turns on the bridge's cache of compiled recipes, unless the user has set it up."""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import vllm.envs

from vllm_gaudi.device.bridge import bridge_version, card_types
from vllm_gaudi.log import logger

if TYPE_CHECKING:
    from vllm.config import VllmConfig

RECIPE_CACHE = "PT_HPU_RECIPE_CACHE_CONFIG"
RECIPE_CACHE_MB = 8192


def enable_recipe_cache(config: "VllmConfig") -> None:
    """Keeps compiled recipes between runs, in a folder named after all that invalidates them."""
    root = Path(vllm.envs.VLLM_CACHE_ROOT) / "gaudi_recipes"
    ours = f"{root}{os.sep}"  # an earlier engine of this process may have set it, for another model
    if not os.environ.get(RECIPE_CACHE, ours).startswith(ours):
        return
    model = config.model_config
    parallel = config.parallel_config
    factors = (
        bridge_version(),
        torch.__version__,
        card_types(),
        sorted(item for item in os.environ.items() if item[0].startswith("PT_HPU_") and item[0] != RECIPE_CACHE),
        model.dtype,
        model.quantization,
        config.cache_config.cache_dtype,
        model.hf_text_config.to_json_string(),
        parallel.tensor_parallel_size,
        parallel.enable_expert_parallel,
    )
    folder = root / hashlib.sha256(repr(factors).encode()).hexdigest()[:16]
    try:
        if "," in str(folder):
            raise OSError("the bridge cannot take a path with a comma")
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        logger.warning("No recipe cache in %s (%s); every start will compile afresh.", folder, error)
        return
    os.environ[RECIPE_CACHE] = f"{folder},false,{RECIPE_CACHE_MB}"
