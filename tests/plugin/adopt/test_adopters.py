import importlib

import pytest
from torch import nn

from tests.support.devices import DEVICES, open_device
from tests.support.models import tiny
from tests.support.processes import isolated
from vllm_gaudi.errors import StartupError


def refusals(folder):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import PrefillPrefixLMAttention
    from vllm.model_executor.layers.attention.rswa_attention import RSWAAttention
    from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
    from vllm.model_executor.layers.mamba.abstract import MambaBase

    from vllm_gaudi.plugin.adopt.adopters import adopt_model

    class OwnAttention(Attention):
        pass

    class OwnExperts(MoERunner):
        pass

    class MambaMixer(MambaBase, nn.Module):
        pass

    MambaMixer.__abstractmethods__ = frozenset()

    def blank(kind):
        layer = object.__new__(kind)
        nn.Module.__init__(layer)
        return layer

    def refusal(layers, registered=()):
        with pytest.raises(StartupError) as error:
            adopt_model(nn.ModuleList(layers), registered, open_device("cpu"))
        return str(error.value)

    with set_current_vllm_config(EngineArgs(model=folder).create_engine_config()):
        plain, outside = (Attention(2, 8, 1.0, prefix=prefix) for prefix in "ab")
        others = [
            PrefillPrefixLMAttention(2, 8, 1.0, prefix="c"),
            RSWAAttention(2, 8, 1.0, prefix="d", rswa_window=4),
            OwnAttention(2, 8, 1.0, prefix="e"),
            blank(OwnExperts),
            blank(MambaMixer),
        ]
    return refusal([plain, *others]), refusal([], [outside])


def test_attention_experts_and_state_layers_that_nobody_claims_are_refused_by_name():
    in_model, outside = isolated(DEVICES[0], refusals, tiny("llama")[0])
    names = ("PrefillPrefixLMAttention", "RSWAAttention", "OwnAttention", "OwnExperts", "MambaMixer")
    assert in_model == f"vllm_gaudi does not support {'; '.join(f'{name} layers' for name in names)} yet."
    assert outside == "vllm_gaudi does not support Attention layers yet."


def claimed_names():
    from vllm_gaudi.plugin.adopt.adopter import type_name
    from vllm_gaudi.plugin.adopt.adopters import ADOPTERS

    claimed = [name for adopter in ADOPTERS for name in adopter.types]
    found = [getattr(importlib.import_module(module), name) for module, name in (n.rsplit(".", 1) for n in claimed)]
    return claimed, list(map(type_name, found))


def test_each_claimed_type_exists_in_this_vllm_and_has_one_adopter():
    claimed, found = isolated(DEVICES[0], claimed_names)
    assert claimed == found
    assert len(set(claimed)) == len(claimed)
