"""Has the ranks of one machine meet in a file.

They would meet in torch's TCP store, which listens on every address whichever it is given, and asks for no key.
"""

import tempfile
import uuid
from pathlib import Path

from vllm_gaudi.plugin.patches.patch import Original, patch


def _meeting_place(original: Original, address: str, port: int) -> str:
    """torch deletes the file when its last user lets go. Ranks on several machines are given another place later."""
    return f"file://{Path(tempfile.gettempdir(), f'vllm-gaudi-ranks-{uuid.uuid4().hex}')}"


of_one_rank = patch("vllm.v1.executor.uniproc_executor:get_distributed_init_method")(_meeting_place)
of_several_ranks = patch("vllm.v1.executor.multiproc_executor:get_distributed_init_method")(_meeting_place)
