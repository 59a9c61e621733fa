"""Lists the kernels of a mixed step."""

from vllm_gaudi.cache.kernels import slices
from vllm_gaudi.cache.kernels.decode import DecodeGroups
from vllm_gaudi.cache.kernels.kernel import Kernel
from vllm_gaudi.cache.kernels.shared import SharedPrefixes
from vllm_gaudi.cache.kernels.tiles import PrefillTiles
from vllm_gaudi.cache.long_lists import LongLists
from vllm_gaudi.cache.visible_blocks import VisibleBlocks
from vllm_gaudi.device.base import Device


def kernels_of(visible: VisibleBlocks, long_lists: LongLists | None, device: Device) -> list[Kernel]:
    """They take their shares in this order. The last two can take any decode and any chunk."""
    limits = visible.buckets.limits
    decodes = DecodeGroups(visible, long_lists)
    kernels: list[Kernel] = []
    can_share = device.kernels.shared_prefix and limits.shares_blocks and limits.max_rows > 1
    if can_share and long_lists and long_lists.can_occur:
        kernels.append(SharedPrefixes(decodes, long_lists))
    if slices.can_serve(visible, device):
        return [*kernels, slices.LongRuns(decodes), decodes, PrefillTiles(visible, slices.FEWEST_QUERIES)]
    return [*kernels, decodes, PrefillTiles(visible, limits.max_tokens)]
