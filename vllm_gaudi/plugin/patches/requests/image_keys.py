"""Caches an image by its content, whatever uuid it comes with.

Both versions cache it by the uuid, so a second image with the same one, even from another client, gets the first one's
answer. Here a uuid counts only where it comes alone. It must then be too long to guess, and have named just one image.
"""

import copy
import hashlib
import threading
from collections.abc import Sequence

import cachetools
from vllm.multimodal.processing import ProcessorInputs

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend.refusal import refusal
from vllm_gaudi.plugin.patches.patch import Original, patch

FEWEST_CHARACTERS = 32

# It holds None for a uuid that has come with different images.
_content_by_uuid: cachetools.LRUCache[bytes, str | None] = cachetools.LRUCache(maxsize=2**16)
_lock = threading.Lock()


@patch("vllm.multimodal.processing:ProcessorInputs.get_mm_hashes")
def get_hashes(original: Original, inputs: ProcessorInputs, *args: object) -> dict[str, list[str]]:
    uuids = {modality: given for modality, given in (inputs.mm_uuid_items or {}).items() if any(map(_is_given, given))}
    lone_uuids: dict[str, Sequence[str | None]] = {
        modality: [uuid if item is None else None for uuid, item in zip(uuids[modality], items, strict=True)]
        for modality, items in inputs.mm_data_items.items()
        if modality in uuids
    }
    by_content = copy.copy(inputs)
    by_content.mm_uuid_items = lone_uuids
    hashes = original(by_content, *args)
    with _lock:
        for modality, lone in lone_uuids.items():
            for place, uuid in enumerate(uuids[modality]):
                if lone[place] is not None:
                    hashes[modality][place] = _recall(present(uuid))
                elif uuid is not None and len(uuid) >= FEWEST_CHARACTERS:
                    _remember(uuid, hashes[modality][place])
    return hashes


def _is_given(uuid: str | None) -> bool:
    return uuid is not None


def _remember(uuid: str, content: str) -> None:
    if _content_by_uuid.setdefault(_key(uuid), content) != content:
        _content_by_uuid[_key(uuid)] = None


def _recall(uuid: str) -> str:
    content = _content_by_uuid.get(_key(uuid))
    if content is None:
        problem = f"needs its image, unless it has {FEWEST_CHARACTERS} characters or more and has come with just one"
        raise refusal("uuid", problem)
    return content


def _key(uuid: str) -> bytes:
    return hashlib.sha256(uuid.encode()).digest()
