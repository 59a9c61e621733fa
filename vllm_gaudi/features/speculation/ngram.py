"""Drafts what followed the last time that a request's newest tokens occurred in it."""

import numpy as np
import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.features.speculation.drafter import Drafter
from vllm_gaudi.features.speculation.progress import Progress
from vllm_gaudi.sampling.options import OptionTable
from vllm_gaudi.step.layout import DRAFT_SAMPLES
from vllm_gaudi.step.types import Hidden, Request


class NgramDrafter(Drafter):
    """Keeps every row's tokens on the device, in a flat table, since only a direct write stays in place on a card."""

    def __init__(self, progress: Progress, max_length: int, shortest: int, longest: int, compiler: Compiler) -> None:
        super().__init__(progress, max_length)
        buckets = progress.layout.buckets
        self._shortest = shortest
        self._longest = min(longest, buckets.limits.max_length)
        self._device = compiler.device
        self._index_range = compiler.index_range
        self._room = buckets.limits.max_length + progress.decode_query_len  # a step writes all its picks
        self._history = torch.zeros((buckets.spare_row + 1) * self._room, dtype=torch.int32, device=self._device.type)
        self._store = compiler.compile(self._store_row)
        self._draft = compiler.compile(self._look_up)

    def admit(self, row: int, request: Request) -> None:
        """Stores the request's tokens with one upload and one launch.

        The steps would not bring the tokens of a prefix hit.
        """
        packed = np.concatenate(([row, len(request.token_ids)], request.token_ids), dtype=np.int32)
        self._store(self._device.upload_padded(packed, 2 + self._room))

    def __call__(self, hidden: Hidden, options: OptionTable) -> None:
        batch = hidden.batch
        if batch.sampling:
            self._draft(batch.buffer, self._index_range(batch.shape.samples, "samples"))

    # What follows is traced.

    def _store_row(self, packed: Tensor) -> None:
        row, length, tokens = packed.split((1, 1, self._room))
        places = torch.arange(self._room, device=row.device)
        self._history.index_copy_(0, row.long() * self._room + places, torch.where(places < length, tokens, 0))

    def _look_up(self, buffer: Tensor, sample_range: Tensor) -> None:
        """Of the longest matches, the first is taken: it has the most tokens after it."""
        rows = DRAFT_SAMPLES.read(buffer, sample_range).rows
        own = self.progress.read(rows)
        offsets = torch.arange(self.progress.decode_query_len, device=rows.device)
        entries = rows.long()[:, None] * self._room + (own.position - own.accepted) + offsets
        self._history.index_copy_(0, entries.flatten(), own.picked.flatten())
        history = self._history.view(-1, self._room).index_select(0, rows)

        lengths = self._match_lengths(history, own.position)
        end = lengths.argmax(-1, keepdim=True)
        found = lengths.gather(1, end) >= self._shortest
        drafted = torch.where(found, (own.position - end).clamp(max=self.progress.decode_query_len - 1), 0)
        inputs = torch.cat((own.inputs[:, :1], history.gather(1, end + offsets[1:])), dim=1)
        self.progress.write(rows, own._replace(drafted=drafted, inputs=inputs))

    def _match_lengths(self, history: Tensor, position: Tensor) -> Tensor:
        """Counts, as float32 [rows, room], how many tokens that end at each earlier place equal the newest."""
        padded = torch.cat((torch.full_like(history[:, : self._longest], -1), history), dim=1)
        newest = padded.gather(1, position + self._longest - torch.arange(self._longest, device=history.device))
        matches = torch.arange(self._room, device=history.device) < position
        lengths = torch.zeros_like(history, dtype=torch.float32)
        for back in range(self._longest):
            first = self._longest - back
            matches = matches & (padded[:, first : first + self._room] == newest[:, back : back + 1])
            lengths = lengths + matches
        return lengths
