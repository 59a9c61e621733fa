"""A recipe may overwrite an intermediate that it is the last to read.

Only an opaque op can keep hold of such memory, so only what one of them returned or was given is of interest.
"""

from collections import defaultdict
from typing import NamedTuple

import torch

from .placement import CUTTING, Place
from .trace import Op, memory_of, on_card, tensors_in


class Scratch(NamedTuple):
    value: torch.fx.Node
    last_use: torch.fx.Node
    holder: Op  # the opaque op that may still refer to it


def _is_reusable(tensor, users, places):
    """The bridge leaves alone what has a view, or is written, outside recipes."""
    memory = memory_of(tensor)
    eager = [op for op in users if places[op] in CUTTING]
    if any(memory_of(each) == memory and each is not tensor for op in eager for each in op.inputs):
        return False
    if any(memory_of(each) == memory for op in eager for each in op.written):
        return False
    readers = [op for op in users if places[op] is not Place.FREE]
    return bool(readers) and places[readers[-1]] is Place.RECIPE


def find_scratch(trace, places):
    holders = {}
    users = defaultdict(list)
    for op in trace.ops:
        for tensor in op.inputs:
            users[memory_of(tensor)].append(op)
        if places[op] is Place.OPAQUE:
            for tensor in op.inputs + op.outputs:
                holders.setdefault(memory_of(tensor), op)
    for tensor in tensors_in(trace.inputs) + trace.outputs:
        holders.pop(memory_of(tensor), None)

    found = []
    for node, value in trace.values.items():
        if node.op == "get_attr" or not isinstance(value, torch.Tensor) or not on_card(value):
            continue
        memory = memory_of(value)
        holder = holders.pop(memory, None)
        if holder and _is_reusable(value, users[memory], places):
            found.append(Scratch(node, users[memory][-1].node, holder))
    return found
