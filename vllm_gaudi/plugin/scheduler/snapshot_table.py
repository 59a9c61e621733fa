"""Says which snapshot of the state layers belongs to which block of the prefix cache, and which goes next."""

from collections import OrderedDict
from collections.abc import Hashable


class SnapshotTable:
    """Snapshots are numbered from 1, and found by the hash of the block at whose end they were taken."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._by_hash: OrderedDict[Hashable, int] = OrderedDict()  # the next to go is first
        self._loaded_before: set[int] = set()
        self._in_step: set[int] = set()

    def __contains__(self, block_hash: Hashable) -> bool:
        return block_hash in self._by_hash

    def begin_step(self) -> None:
        """A step's loads must all come before its saves."""
        self._in_step.clear()

    def load(self, block_hash: Hashable) -> int:
        """A first load does not prolong a snapshot's life: a conversation's next turn leaves a later one behind."""
        snapshot = self._by_hash[block_hash]
        if snapshot in self._loaded_before:
            self._by_hash.move_to_end(block_hash)
        self._loaded_before.add(snapshot)
        self._in_step.add(snapshot)
        return snapshot

    def save(self, block_hash: Hashable) -> int | None:
        """Gives the snapshot to write, or None if there is one already, or if this step uses them all."""
        if block_hash in self._by_hash:
            self._by_hash.move_to_end(block_hash)
            return None
        snapshot = len(self._by_hash) + 1 if len(self._by_hash) < self._count else self._evict()
        if snapshot is not None:
            self._by_hash[block_hash] = snapshot
            self._loaded_before.discard(snapshot)
            self._in_step.add(snapshot)
        return snapshot

    def clear(self) -> None:
        self._by_hash.clear()

    def _evict(self) -> int | None:
        for block_hash, snapshot in self._by_hash.items():
            if snapshot not in self._in_step:
                return self._by_hash.pop(block_hash)
        return None
