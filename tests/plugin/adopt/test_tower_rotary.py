import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.devices import DEVICES, open_device
from tests.support.processes import isolated


class OpsOnTheCard(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_cpu:
            self.names.add(op.overloadpacket.__name__)
        return result


def tables_and_ops():
    from transformers.models.gemma4.modeling_gemma4 import Gemma4VisionConfig, Gemma4VisionRotaryEmbedding

    from vllm_gaudi.plugin.adopt.adopters import adopt_model

    card = open_device("hpu")
    states = torch.zeros(1, dtype=torch.bfloat16)
    positions = torch.cartesian_prod(torch.arange(-1, 840, 7), torch.arange(3))[None]
    layer = Gemma4VisionRotaryEmbedding(Gemma4VisionConfig())
    expected = layer(states, positions)
    adopt_model(layer.to("hpu"), (), card)
    inputs = (states.to("hpu"), positions.to("hpu"))
    with OpsOnTheCard() as ops:
        tables = layer(*inputs)
    assert [table.device.type for table in tables] == ["hpu", "hpu"]
    torch.testing.assert_close([table.cpu() for table in tables], list(expected), atol=0, rtol=0)
    return ops.names


@pytest.mark.skipif("hpu" not in DEVICES, reason="needs a card or the stand-in")
def test_the_card_is_only_given_transformers_finished_tables():
    assert isolated("hpu", tables_and_ops) == {"_to_copy"}
