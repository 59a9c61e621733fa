"""The padded sizes of a step. They fix its upload's layout, and all that a card compiles for it."""

import enum
from dataclasses import dataclass
from typing import NamedTuple


class PieceKind(enum.Enum):
    GROUP = "decode group"  # single tokens of several requests
    TILE = "prefill tile"  # queries of one or several requests, with all their keys, under a mask
    DIAGONAL = "prefill diagonal"  # a long run of one request, with its own keys
    SLICE = "prefill slice"  # the same run, with some of the keys before it
    TEXTS = "encoder tile"  # queries of whole texts, or of part of one, with those texts' keys
    SINGLES = "state of single tokens"
    RUN = "state of a run"  # consecutive tokens of one request


class Piece(NamedTuple):
    """One launch of a mixed step's attention or state layer."""

    kind: PieceKind
    queries: int
    blocks: int  # or keys, where there is no cache


class Recipe(NamedTuple):
    """Something that a card compiles separately. Any step also fits a recipe of its family whose sizes are larger."""

    family: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.family} {list(self.sizes)}"


@dataclass(frozen=True)
class DecodeShape:
    """Every request has one token, or that and its drafts. On a card, attention is then part of the layer's graph."""

    tokens: int
    samples: int = 0  # 0 if no request samples
    block_lists: tuple[int, ...] = ()  # on a card, for each kind of attention layer: the length of its block list
    drafting: tuple[int, ...] = ()  # with a model as the drafter: the rows of its passes, and then their block lists

    def recipes(self) -> list[Recipe]:
        return [Recipe("decode step", (self.tokens, *self.block_lists)), *_sampling_recipes(self)]

    def resized(self, recipes: list[Recipe]) -> "DecodeShape":
        """The shape whose `recipes()` these are."""
        sizes = (recipe.sizes for recipe in recipes)
        tokens, *block_lists = next(sizes)
        return DecodeShape(tokens, self.samples and next(sizes)[0], tuple(block_lists), next(sizes, ()))


@dataclass(frozen=True)
class MixedShape:
    """Any other step. Its attention runs apart from the layer's graph."""

    tokens: int
    samples: int = 0
    pieces: tuple[tuple[Piece, ...], ...] = ()  # on a card, for each kind of attention layer
    state_pieces: tuple[Piece, ...] = ()  # for all state layers
    drafting: tuple[int, ...] = ()  # as in a decode step

    def recipes(self) -> list[Recipe]:
        attention = [
            Recipe(f"{piece.kind.value} of attention {kind}", (piece.queries, piece.blocks))
            for kind, pieces in enumerate(self.pieces)
            for piece in pieces
        ]
        state = [Recipe(piece.kind.value, (piece.queries, piece.blocks)) for piece in self.state_pieces]
        return [Recipe("mixed step", (self.tokens,)), *attention, *state, *_sampling_recipes(self)]

    def resized(self, recipes: list[Recipe]) -> "MixedShape":
        """The shape whose `recipes()` these are."""
        sizes = (recipe.sizes for recipe in recipes)
        (tokens,) = next(sizes)
        *attention, state = (
            tuple(Piece(piece.kind, *next(sizes)) for piece in pieces) for pieces in (*self.pieces, self.state_pieces)
        )
        return MixedShape(tokens, self.samples and next(sizes)[0], tuple(attention), state, next(sizes, ()))


Shape = DecodeShape | MixedShape


def _sampling_recipes(shape: Shape) -> list[Recipe]:
    recipes = [Recipe("sampler", (shape.samples,))] if shape.samples else []
    return [*recipes, Recipe("draft pass", shape.drafting)] if shape.drafting else recipes
