"""The board: all that the device needs to know about a step, as one int32 [records, 3] tensor.

    samples   (token index, row, position)        always as many as the largest row bucket
    tokens    (token id, position, cache slot)    a negative id, ~row, means that row's last sampled token
    then, in a decode step:
    blocks    (id, owner, start)
    or, in a mixed step, for each decode group and then each prefill tile:
    queries   (token index, owner, position)
    blocks    (id, owner, start)

The bridge compiles a graph anew for each storage offset of its inputs, so graphs never get slices. They get the whole
board, whose size is fixed, with a cursor into it and a ruler for the number of records to read.
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shape:
    """The padded sizes of a step, which fix the board's layout."""

    tokens: int
    samples: int = 0  # 0 if no request samples
    blocks: int = 0  # above 0 in a decode step, whose attention is part of the layer graph
    groups: tuple[int, ...] = ()  # a mixed step's decode groups: the listed blocks of each
    tiles: tuple[tuple[int, int], ...] = ()  # a mixed step's prefill tiles: the queries and listed blocks of each

    def parts(self) -> set[tuple[str | int, ...]]:
        """What a card compiles separately for this step."""
        parts: set[tuple[str | int, ...]] = {
            ("decode step", self.tokens, self.blocks) if self.blocks else ("mixed step", self.tokens),
            *(("decode group", blocks) for blocks in self.groups),
            *(("prefill tile", *tile) for tile in self.tiles),
        }
        return parts | {("sampler", self.samples)} if self.samples else parts


def read(board: Tensor, start: Tensor | int, ruler: Tensor) -> tuple[Tensor, ...]:
    """The three int64 columns of as many records as `ruler` is long."""
    return board.index_select(0, ruler + start).long().unbind(1)
