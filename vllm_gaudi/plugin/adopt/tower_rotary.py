"""Works a tower's rotary angles in transformers' own code out on the host, in float32.

From transformers 5.19 on, that code has cost Gemma 4 accuracy on a card.
"""

import copy

from torch import Tensor, nn

from vllm_gaudi.device.base import Device
from vllm_gaudi.plugin.adopt.adopter import Adopter


def _adopt(layer: nn.Module, device: Device) -> None:
    if device.type == "cpu":
        return
    on_host = copy.copy(layer)
    on_host._buffers = {name: buffer.cpu().float() for name, buffer in layer.named_buffers(recurse=False)}

    def forward(x: Tensor, position_ids: Tensor) -> tuple[Tensor, ...]:
        """Of `x`, only the type and the device are read."""
        tables = on_host.forward(x.new_empty(0, device="cpu"), position_ids.cpu())
        return tuple(table.to(x.device) for table in tables)

    layer.forward = forward


TOWER_ROTARY = Adopter(("transformers.models.gemma4.modeling_gemma4.Gemma4VisionRotaryEmbedding",), _adopt)
