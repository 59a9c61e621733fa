"""Caches an image by its content, whatever uuid it comes with.

Both versions cache it by the uuid, so a second image with the same one, even from another client, gets the first one's
answer. Here a uuid counts only where it comes alone, and then means the image that last came with it.
"""

import copy
import hashlib
import threading

import cachetools
from vllm.multimodal.processing import ProcessorInputs

from vllm_gaudi.plugin.patches.patch import Original, patch

_content_by_uuid: cachetools.LRUCache[bytes, str] = cachetools.LRUCache(maxsize=2**16)
_lock = threading.Lock()


@patch("vllm.multimodal.processing:ProcessorInputs.get_mm_hashes")
def get_hashes(original: Original, inputs: ProcessorInputs, *args: object) -> dict[str, list[str]]:
    uuids = {modality: given for modality, given in (inputs.mm_uuid_items or {}).items() if any(map(_is_given, given))}
    lone_uuids = {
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
                if not (uuid and uuid.strip()):
                    continue
                key = hashlib.sha256(f"{modality}:{uuid}".encode()).digest()
                if lone[place] is None:
                    _content_by_uuid[key] = hashes[modality][place]
                hashes[modality][place] = _content_by_uuid.get(key, hashes[modality][place])
    return hashes


def _is_given(uuid: str | None) -> bool:
    return uuid is not None
