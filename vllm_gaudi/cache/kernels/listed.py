"""Lists the kernels of a mixed step."""

from vllm_gaudi.cache.kernels import slices
from vllm_gaudi.cache.kernels.decode import DecodeGroups
from vllm_gaudi.cache.kernels.kernel import Kernel
from vllm_gaudi.cache.kernels.tiles import PrefillTiles
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.device.base import Device


def kernels_of(visible: VisibleBlocks, device: Device) -> list[Kernel]:
    """They take their shares in this order. Tiles come last, since they can take any chunk."""
    if slices.can_serve(visible, device):
        return [DecodeGroups(visible), slices.LongRuns(visible), PrefillTiles(visible, slices.FEWEST_QUERIES)]
    return [DecodeGroups(visible), PrefillTiles(visible, visible.buckets.limits.max_tokens)]
