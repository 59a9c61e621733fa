"""Defines the padded sizes of a step. They fix its upload's layout, and all that a card compiles for it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm_gaudi.step.layout import Section

SizedSections = list[tuple["Section", int]]  # each with its number of records


@dataclass(frozen=True, eq=False)
class CallType:
    """It is one graph of a kernel. It is declared beside that kernel."""

    name: str
    sections: Callable[[int, int], SizedSections]  # of the step buffer, for a call's queries and blocks


class KernelCall(NamedTuple):
    """It is one launch of a mixed step's attention or state layer."""

    type: CallType
    queries: int
    blocks: int  # or keys, where there is no cache

    def sections(self) -> SizedSections:
        return self.type.sections(self.queries, self.blocks)


class Recipe(NamedTuple):
    """It is something that a card compiles separately.

    Any step also fits a recipe of its family whose sizes are larger.
    """

    family: str
    sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.family} {list(self.sizes)}"


@dataclass(frozen=True)
class DecodeShape:
    """On a card, its attention is part of the layer's graph. Every request has one token, or that and its drafts."""

    tokens: int
    samples: int = 0  # 0 if no request samples
    block_lists: tuple[int, ...] = ()  # on a card, for each attention type: the length of its block list
    drafting: tuple[int, ...] = ()  # with a model as the drafter: the rows of its passes, and then their block lists
    in_place: bool = False  # whether entry i of each list is block i
    part_sizes: tuple[int, ...] = ()  # see `Part.step_sizes`

    def recipes(self) -> list[Recipe]:
        family = "decode step in place" if self.in_place else "decode step"
        return [Recipe(family, (self.tokens, *self.block_lists, *self.part_sizes)), *_sampling_recipes(self)]

    def of_drafting_pass(self) -> "Shape":
        return DecodeShape(self.drafting[0])

    def resized(self, recipes: list[Recipe]) -> "DecodeShape":
        """Gives the shape whose `recipes()` these are."""
        sizes = (recipe.sizes for recipe in recipes)
        of_layers = next(sizes)
        after_lists = 1 + len(self.block_lists)
        return DecodeShape(
            tokens=of_layers[0],
            samples=self.samples and next(sizes)[0],
            block_lists=of_layers[1:after_lists],
            drafting=next(sizes, ()),
            in_place=self.in_place,
            part_sizes=of_layers[after_lists:],
        )


@dataclass(frozen=True)
class MixedShape:
    """Its attention runs apart from the layer's graph: for a chunk, a long list of blocks, or sparse attention."""

    tokens: int
    samples: int = 0
    attention_calls: tuple[tuple[KernelCall, ...], ...] = ()  # on a card, for each attention type
    state_calls: tuple[KernelCall, ...] = ()  # for all state layers
    drafting: tuple[int, ...] = ()  # as in a decode step
    part_sizes: tuple[int, ...] = ()
    drafting_calls: tuple[KernelCall, ...] = ()  # of those passes, if their attention is not in the layer's graph

    def recipes(self) -> list[Recipe]:
        attention = [
            Recipe(f"{call.type.name} of attention {attention_type}", (call.queries, call.blocks))
            for attention_type, calls in (*enumerate(self.attention_calls), (0, self.drafting_calls))
            for call in calls
        ]
        state = [Recipe(call.type.name, (call.queries, call.blocks)) for call in self.state_calls]
        return [Recipe("mixed step", (self.tokens, *self.part_sizes)), *attention, *state, *_sampling_recipes(self)]

    def of_drafting_pass(self) -> "Shape":
        rows = self.drafting[0]
        return MixedShape(rows, attention_calls=(self.drafting_calls,)) if self.drafting_calls else DecodeShape(rows)

    def resized(self, recipes: list[Recipe]) -> "MixedShape":
        """Gives the shape whose `recipes()` these are."""
        sizes = (recipe.sizes for recipe in recipes)
        tokens, *part_sizes = next(sizes)
        *attention, drafting_calls, state = (
            tuple(KernelCall(call.type, *next(sizes)) for call in calls)
            for calls in (*self.attention_calls, self.drafting_calls, self.state_calls)
        )
        samples = self.samples and next(sizes)[0]
        return MixedShape(tokens, samples, tuple(attention), state, next(sizes, ()), tuple(part_sizes), drafting_calls)


Shape = DecodeShape | MixedShape


def _sampling_recipes(shape: Shape) -> list[Recipe]:
    recipes = [Recipe("sampler", (shape.samples,))] if shape.samples else []
    return [*recipes, Recipe("draft pass", shape.drafting)] if shape.drafting else recipes
