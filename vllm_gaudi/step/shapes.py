"""The padded sizes of a step. They fix its upload's layout, and all that a card compiles for it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


class PieceKind(enum.Enum):
    GROUP = "decode group"  # single tokens of several requests
    TILE = "prefill tile"  # queries of one or several requests, with all their keys, under a mask
    DIAGONAL = "prefill diagonal"  # a long run of one request, with its own keys
    SLICE = "prefill slice"  # the same run, with some of the keys before it


class Piece(NamedTuple):
    """One launch of a mixed step's attention."""

    kind: PieceKind
    queries: int
    blocks: int


class Recipe(NamedTuple):
    """Something that a card compiles separately. Any step also fits a recipe of its family whose sizes are larger."""

    family: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.family} {list(self.sizes)}"


@dataclass(frozen=True)
class DecodeShape:
    """Every request has one token. On a card, attention is then part of the layer's graph."""

    tokens: int
    samples: int = 0  # 0 if no request samples
    block_lists: tuple[int, ...] = ()  # on a card, for each kind of attention layer: the length of its block list

    def recipes(self) -> list[Recipe]:
        return [Recipe("decode step", (self.tokens, *self.block_lists)), *_sampler_recipes(self.samples)]

    def resized(self, recipes: list[Recipe]) -> "DecodeShape":
        """The shape whose `recipes()` these are."""
        tokens, *block_lists = recipes[0].sizes
        return DecodeShape(tokens, self.samples and recipes[-1].sizes[0], tuple(block_lists))


@dataclass(frozen=True)
class MixedShape:
    """Any other step. Its attention runs apart from the layer's graph."""

    tokens: int
    samples: int = 0
    pieces: tuple[tuple[Piece, ...], ...] = ()  # on a card, for each kind of attention layer

    def recipes(self) -> list[Recipe]:
        attention = [
            Recipe(f"{piece.kind.value} of attention {kind}", (piece.queries, piece.blocks))
            for kind, pieces in enumerate(self.pieces)
            for piece in pieces
        ]
        return [Recipe("mixed step", (self.tokens,)), *attention, *_sampler_recipes(self.samples)]

    def resized(self, recipes: list[Recipe]) -> "MixedShape":
        """The shape whose `recipes()` these are."""
        sizes = (recipe.sizes for recipe in recipes)
        (tokens,) = next(sizes)
        pieces = tuple(tuple(Piece(piece.kind, *next(sizes)) for piece in pieces) for pieces in self.pieces)
        return MixedShape(tokens, self.samples and next(sizes)[0], pieces)


Shape = DecodeShape | MixedShape


def _sampler_recipes(samples: int) -> list[Recipe]:
    return [Recipe("sampler", (samples,))] if samples else []
