"""Defines the step buffer: all that the device needs to know about a step, as one int32 [records, 3] tensor.

It is a row of sections. Each is declared once, here or beside its part, with its columns and its padding. `Layout`
gives their order and sizes, and the writer, the readers' offsets and the capacity follow from that.

The bridge compiles a graph anew for each storage offset of its inputs, so graphs never get slices. They get the whole
buffer, whose size is fixed, with a record offset and an index range for the number of records to read.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from vllm_gaudi.ops.cache import PADDING_BLOCK, BlockList
from vllm_gaudi.step.buckets import Buckets, cdiv
from vllm_gaudi.step.shapes import DecodeShape, MixedShape, Shape, SizedSections

Column = Any  # an array where it is written, and an int32 tensor where it is read


class Samples(NamedTuple):
    """Holds the requests that get a token."""

    token_indexes: Column  # in the flat batch
    rows: Column
    positions: Column


class DraftSamples(NamedTuple):
    """Holds the requests that get a token, under speculation."""

    token_indexes: Column  # of the token before the drafts
    rows: Column
    drafts: Column  # how many the scheduler allows


class Directory(NamedTuple):
    """Says where the sections begin: each attention group's, those of state layers, and those of a drafter's passes."""

    record_offsets: Column


class Tokens(NamedTuple):
    """Holds the flat batch."""

    ids: Column  # a negative one, ~row, stands for that row's last token, which only the device knows
    positions: Column
    slot_mapping: Column


class Queries(NamedTuple):
    """Holds the tokens that one group or tile attends for."""

    token_indexes: Column
    owners: Column  # a query sees the listed blocks of the same owner
    positions: Column  # in a tile of layers that look ahead: the last that each sees


class StateRows(NamedTuple):
    """Says whose state is advanced, and from where."""

    rows: Column
    positions: Column  # under speculation, only a bound for them


Records = TypeVar("Records", bound=tuple[Column, ...])


@dataclass(frozen=True, eq=False)
class Section(Generic[Records]):
    """It is a named stretch of the buffer. Its columns are the fields of a NamedTuple, which has at most three."""

    columns: type[Records]
    padding: Callable[[Buckets], tuple[int, int, int]] = lambda buckets: (0, 0, 0)

    def read(self, buffer: Tensor, indexes: Tensor) -> Records:
        """Gives the records at `indexes`, which are an index range plus the section's record offset. It is traced."""
        columns = buffer.index_select(0, indexes).unbind(1)
        return self.columns(*columns[: len(self.columns._fields)])  # type: ignore[attr-defined]


SAMPLES = Section(Samples, lambda buckets: (0, buckets.spare_row, 0))
DRAFT_SAMPLES = Section(DraftSamples, lambda buckets: (0, buckets.spare_row, 0))
NEAR_BLOCKS = Section(BlockList, lambda buckets: PADDING_BLOCK)  # those that each sample's drafts can touch
DIRECTORY = Section(Directory)
TOKENS = Section(Tokens)  # padding is written to block 0, which no request owns
QUERIES = Section(Queries, lambda buckets: (buckets.spare_token, -1, 0))
BLOCKS = Section(BlockList, lambda buckets: PADDING_BLOCK)
STATE_ROWS = Section(StateRows, lambda buckets: (buckets.spare_row, 0, 0))

Filled = tuple[Column, ...]  # the records of one section, as its columns
Contents = dict[Section, Filled]  # the records of the sections that occur once in a step


def count_records(sections: SizedSections) -> int:
    return sum(size for _, size in sections)


def offset_after(indexes: Tensor) -> Tensor:
    """Gives the offset [1] at which the next section begins.

    Adding a symbolic length instead would be an upload on a card.
    """
    return indexes[-1:] + 1


class GroupSize(NamedTuple):
    attention_type: int
    most_records: int  # in any step


class Layout:
    def __init__(
        self, buckets: Buckets, attention_groups: Sequence[GroupSize], grouped: bool = False, state_records: int = 0
    ) -> None:
        """With several cache groups, each attention group begins with the tokens once more, with its own slots."""
        self.buckets = buckets
        self._attention_types = [group.attention_type for group in attention_groups]
        self._grouped = grouped
        self._has_state = state_records > 0
        self.record_offset_count = (0 if grouped else len(attention_groups)) + self._has_state
        limits = buckets.limits
        self.drafting_types = self._attention_types if limits.drafts_by_model else []
        self.near_blocks = cdiv(limits.span - 1, limits.block_size) + 1  # that a span of positions can touch

        self._samples: SizedSections = [(SAMPLES, buckets.rows[-1])]
        if limits.drafts:
            self._samples = [(DRAFT_SAMPLES, buckets.rows[-1]), (NEAR_BLOCKS, buckets.rows[-1] * self.near_blocks)]
        self._entries = len(attention_groups) + self._has_state + len(self.drafting_types)
        self._by_token: list[Section] = [TOKENS]
        self._places: dict[str, int] = {}  # among those, by the name of their columns, which a trace can look up
        self.near_blocks_offset = buckets.rows[-1]
        self.directory_offset = count_records(self._samples)
        self.tokens_offset = self.directory_offset + self._entries

        group_records = sum(group.most_records + grouped * buckets.most_tokens for group in attention_groups)
        drafting_records = len(self.drafting_types) * buckets.blocks[-1]
        self.capacity = (
            count_records(self._head(buckets.most_tokens)) + group_records + state_records + drafting_records
        )

    def add_token_sections(self, sections: Iterable[Section]) -> None:
        """Makes room for a part's sections, before the first step."""
        for section in sections:
            name = section.columns.__name__
            assert name not in self._places, f"two sections are named {name}"
            self._places[name] = len(self._by_token)
            self._by_token.append(section)
            self.capacity += self.buckets.most_tokens

    def _head(self, tokens: int) -> SizedSections:
        """Up to the tokens, all begin at offsets that a trace can hold as constants."""
        return [*self._samples, (DIRECTORY, self._entries), *((section, tokens) for section in self._by_token)]

    def _listed(self, shape: Shape) -> list[SizedSections]:
        """Gives the sections of each entry of the directory."""
        by_type: list[SizedSections]
        state: SizedSections
        if isinstance(shape, DecodeShape):
            by_type = [[(BLOCKS, size)] for size in shape.block_lists]
            state = [(STATE_ROWS, shape.tokens)]
        else:
            *by_type, state = (
                [sized for call in calls for sized in call.sections()]
                for calls in (*shape.attention_calls, shape.state_calls)
            )
        own_tokens: SizedSections = [(TOKENS, shape.tokens)] if self._grouped else []
        attention_groups = [
            own_tokens + (by_type[attention_type] if by_type else []) for attention_type in self._attention_types
        ]
        drafting = [_drafting_sections(shape, attention_type) for attention_type in self.drafting_types]
        return [*attention_groups, state, *drafting] if self._has_state else attention_groups + drafting

    def pack(self, shape: Shape, contents: Contents, listed: Sequence[Filled]) -> np.ndarray:
        """Gives the used part of the buffer. A section that is given no records holds padding alone.

        `listed` fills attention's sections, which repeat, in their order.
        """
        sections = self._head(shape.tokens)
        named = [section for section, _ in sections]
        record_offsets = []
        for own_sections in self._listed(shape):
            record_offsets.append(count_records(sections))
            sections += own_sections
        buffer = np.zeros((count_records(sections), 3), np.int32)
        assert len(buffer) <= self.capacity, f"{shape} needs {len(buffer)} records, of {self.capacity}"

        offset = 0
        contents = {**contents, DIRECTORY: Directory(record_offsets)}
        assert not contents.keys() - named, "a part has written a section that is not among its `sections`"
        for (section, size), records in zip_longest(sections, (*map(contents.get, named), *listed)):
            self._write(buffer[offset : offset + size], section, records)
            offset += size
        return buffer

    def _write(self, space: np.ndarray, section: Section, records: Filled | None) -> None:
        count = 0
        if records is not None and len(records[0]):
            assert type(records) is section.columns, f"{type(records)} where {section.columns} belongs"
            count = len(records[0])
            for place, column in enumerate(records):
                np.copyto(space[:count, place], column, casting="same_kind")  # which refuses floats
        if count < len(space):
            space[count:] = section.padding(self.buckets)

    def read_by_token(self, section: Section[Records], buffer: Tensor, token_range: Tensor) -> Records:
        """Reads one of the sections that have a record for each token. It is traced."""
        records = token_range + self.tokens_offset
        for _ in range(self._places[section.columns.__name__]):
            records = token_range + offset_after(records)
        return section.read(buffer, records)

    def read_record_offsets(self, buffer: Tensor) -> tuple[Tensor, ...]:
        """Gives an offset [1] for each attention type, unless they are grouped, and last for state. It is traced."""
        return _read_directory(buffer, self.tokens_offset - len(self.drafting_types), self.record_offset_count)

    def read_drafting_offsets(self, buffer: Tensor) -> tuple[Tensor, ...]:
        """Gives an offset [1] for each attention type of a drafter's passes."""
        return _read_directory(buffer, self.tokens_offset, len(self.drafting_types))

    def read_group_offset(self, buffer: Tensor, attention_group: Tensor) -> Tensor:
        """Gives the offset [1] of an attention group's sections. It is traced."""
        return DIRECTORY.read(buffer, attention_group + self.directory_offset).record_offsets.long()


def _drafting_sections(shape: Shape, attention_type: int) -> SizedSections:
    if block_lists := shape.drafting[1:]:
        return [(BLOCKS, block_lists[attention_type])]
    calls = shape.drafting_calls if isinstance(shape, MixedShape) else ()
    return [sized for call in calls for sized in call.sections()]


def _read_directory(buffer: Tensor, stop: int, count: int) -> tuple[Tensor, ...]:
    return tuple(buffer[place, :1].long() for place in range(stop - count, stop))
