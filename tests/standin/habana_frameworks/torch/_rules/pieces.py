"""Cuts a graph at its eager ops. Each piece is one recipe, and one launch."""

from collections import defaultdict

from .placement import CUTTING, Place
from .trace import memory_of


def number_pieces(trace, places):
    """The piece of each op in a recipe: the earliest that its inputs allow, since the bridge merges all it can."""
    pieces = {}
    readable_from = defaultdict(int)  # the first piece that may read some memory
    complete_after = defaultdict(int)  # how many pieces must have ended before an eager op may read it
    for op in trace.ops:
        read = [memory_of(tensor) for tensor in op.inputs]
        if places[op] is Place.RECIPE:
            piece = max((readable_from[memory] for memory in read), default=0)
            pieces[op] = piece
            ended = piece + 1
        elif places[op] in CUTTING:
            ended = max((complete_after[memory] for memory in read), default=0)
            piece = ended
        else:
            continue
        for tensor in op.outputs + op.written:
            readable_from[memory_of(tensor)] = piece
            complete_after[memory_of(tensor)] = ended
    return pieces
