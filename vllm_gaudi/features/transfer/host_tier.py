"""Keeps pages in the host's memory, and works off the jobs that store and load them, a little beside each step."""

import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from vllm_gaudi.features.transfer.mover import BlockMover, Contents
from vllm_gaudi.step.buckets import cdiv

STORES_UNDER_WAY = 4  # pieces, unless more are asked for; each holds device memory until it has arrived


@dataclass
class Job:
    id: int
    pages: Sequence[int]
    host_pages: Sequence[int]
    when_stored: Callable[[], None] | None = None  # is called by the tier's thread
    began_at: float = field(default_factory=time.perf_counter)


class Piece(NamedTuple):
    pages: list[int]
    host_pages: list[int]
    last_of: list[Job]  # the jobs that it completes


class Backlog:
    """Holds jobs of one direction, in order, and cuts them into pieces."""

    def __init__(self, most_pages: int) -> None:
        self.jobs: deque[Job] = deque()
        self._most_pages = most_pages
        self._taken = 0  # pages of the first job

    def next_piece(self) -> Piece:
        piece = Piece([], [], [])
        while self.jobs and (room := self._most_pages - len(piece.pages)):
            job = self.jobs[0]
            share = slice(self._taken, self._taken + room)
            piece.pages.extend(job.pages[share])
            piece.host_pages.extend(job.host_pages[share])
            self._taken += room
            if self._taken >= len(job.pages):
                piece.last_of.append(self.jobs.popleft())
                self._taken = 0
        return piece


class HostTier:
    """One thread does all reading and writing of the host's pages, in the order in which they were asked for."""

    def __init__(self, mover: BlockMover, host_pages: int, pages_under_way: int = 0) -> None:
        self._mover = mover
        self._most_under_way = max(STORES_UNDER_WAY, cdiv(pages_under_way, mover.most_pages))
        self.pool = [np.empty((host_pages, width), np.uint8) for width in mover.widths]
        self._thread = ThreadPoolExecutor(1, "host tier")
        self._stores = Backlog(mover.most_pages)
        self._loads = Backlog(mover.most_pages)
        self._arriving: deque[tuple[Piece, Future[None]]] = deque()
        self._next_load: tuple[Piece, Future[Contents]] | None = None
        self._finished: list[Job] = []

    def store(self, job: Job) -> None:
        """Whatever writes its pages has been launched. They keep their contents until it has finished, or a `flush`."""
        self._stores.jobs.append(job)

    def load(self, job: Job) -> None:
        self._loads.jobs.append(job)

    def advance(self, is_idle: bool) -> None:
        """It waits for a copy only if there is no step to run."""
        self._note_arrivals()
        while self._stores.jobs and len(self._arriving) < self._most_under_way:
            self._launch_store()
        self._read_ahead()
        if self._next_load and (is_idle or self._next_load[1].done()):
            self._launch_load()
            if is_idle:
                self._mover.device.synchronize()  # or uploads could pile up on the device
        elif is_idle and self._arriving:
            self._await_oldest()

    def flush(self, job_ids: Collection[int]) -> None:
        """Launches what is left of these jobs, since their pages are about to be used for something else."""
        while any(job.id in job_ids for job in self._stores.jobs):
            if len(self._arriving) == self._most_under_way:
                self._await_oldest()
            self._launch_store()
        while any(job.id in job_ids for job in self._unfinished_loads()):
            self._read_ahead()
            self._launch_load()

    def finish_all(self) -> None:
        self.flush({job.id for job in (*self._stores.jobs, *self._unfinished_loads())})
        while self._arriving:
            self._await_oldest()

    def take_finished(self) -> list[Job]:
        """A load is finished once it is launched, since any step that reads its pages is launched later."""
        finished = self._finished
        self._finished = []
        return finished

    def _launch_store(self) -> None:
        piece = self._stores.next_piece()
        wait = self._mover.take(piece.pages)
        self._arriving.append((piece, self._thread.submit(self._write, piece, wait)))

    def _write(self, piece: Piece, wait: Callable[[], Contents]) -> None:
        for stored, rows in zip(self.pool, wait(), strict=True):
            stored[piece.host_pages] = rows
        for job in piece.last_of:
            if job.when_stored:
                job.when_stored()

    def _note_arrivals(self) -> None:
        while self._arriving and self._arriving[0][1].done():
            self._await_oldest()

    def _await_oldest(self) -> None:
        piece, written = self._arriving.popleft()
        written.result()
        self._finished += piece.last_of

    def _unfinished_loads(self) -> list[Job]:
        return [*(self._next_load[0].last_of if self._next_load else ()), *self._loads.jobs]

    def _read_ahead(self) -> None:
        if self._next_load is None and self._loads.jobs:
            piece = self._loads.next_piece()
            self._next_load = (piece, self._thread.submit(self._mover.padded, self.pool, piece.host_pages))

    def _launch_load(self) -> None:
        assert self._next_load is not None
        piece, contents = self._next_load
        self._next_load = None
        self._read_ahead()
        self._mover.put(piece.pages, contents.result())
        self._finished += piece.last_of
