"""Keeps what a model in transformers' own code does to its logits, such as a soft cap.

vLLM 0.26.0 runs only its stack.
"""

import copy
import gc
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from vllm_gaudi.errors import unsupported

_TINY = 2.0**-30  # where a cap changes nothing
_HUGE = 2.0**30  # where only the cap is left


def keep_what_follows_the_head(model: Any) -> None:
    """Finds it by passing known logits through the whole class, and refuses anything but a scale and a soft cap."""
    if not hasattr(model, "logits_processor"):  # an earlier stage of a pipeline
        return
    given = torch.tensor([_TINY, _HUGE, *range(-200, 200, 3)], dtype=torch.float64, device="cpu")
    refusal = unsupported("what this model does around its output head, in transformers' own code,")
    try:
        found = _final_logits(model, given)
    except Exception as error:
        raise refusal from error
    finally:
        gc.collect()  # a plan would count the weights of that class, as meta tensors are what it counts
    if found is None:
        return
    slope = float(found[0]) / _TINY
    limit = float(found[1])
    is_capped = limit < slope * _HUGE / 2
    fitted = limit * torch.tanh(given * slope / limit) if is_capped else given * slope
    if found.shape != given.shape or not torch.allclose(found, fitted, rtol=1e-5):
        raise refusal
    model.logits_processor.soft_cap = limit / slope if is_capped else None  # vLLM caps first, and then scales
    model.logits_processor.scale = slope


def _final_logits(model: Any, logits: Tensor) -> Tensor | None:
    """Gives None if the checkpoint names no class with a head."""
    with torch.device("meta"):
        whole = _build_with_head(copy.deepcopy(model.config), model.model_config.trust_remote_code)
    if whole is None or whole.get_output_embeddings() is None:
        return None
    states = logits[None, None]
    for stack in (whole.base_model, whole.get_decoder()):
        if stack is not whole:
            stack.forward = lambda *args, **kwargs: _StatesAlone(states)
    whole.get_output_embeddings().forward = lambda states: states
    return whole.eval()(inputs_embeds=states).logits.double().flatten().cpu()


def _build_with_head(config: PreTrainedConfig, trust_remote_code: bool) -> PreTrainedModel | None:
    import transformers

    if trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", ()):
        return transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=True)
    named = [getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)]
    return named[0]._from_config(config) if named else None


class _StatesAlone:
    """It is a stack's output, in which every other field is None."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None
