"""Which writes to a graph's inputs stay in place. For others the card builds a whole new buffer and copies it back."""

from collections import defaultdict

import torch

from .placement import CUTTING
from .trace import memory_of, on_card

aten = torch.ops.aten


def _is_plain_add(op, buffer):
    if op.target is not aten.add_.Tensor or not isinstance(op.args[1], torch.Tensor):
        return False
    floats = (torch.float32, torch.bfloat16, torch.float16)
    return buffer.dtype in floats and op.args[1].dtype == buffer.dtype and buffer.is_contiguous()


def _in_place_by_new_rule(buffer, writes, options):
    """At most one index_copy_, and any number of additions."""
    others = [op for op in writes if not (options.reinplace_add and _is_plain_add(op, buffer))]
    return not others or _is_one_index_copy(others, options)


def _in_place_by_old_rule(writes, users, places, options):
    """One index_copy_, with no reader before it and no eager reader after it."""
    if not _is_one_index_copy(writes, options) or users[0] is not writes[0]:
        return False
    return not any(places[op] in CUTTING for op in users[1:])


def _is_one_index_copy(writes, options):
    return options.use_inplace_index_copy and [op.target for op in writes] == [aten.index_copy_.default]


def _stays_in_place(buffer, writes, users, places, options):
    if any(op.args[0] is not buffer for op in writes):  # through a view
        return False
    if all(op.target is aten.copy_.default for op in writes):  # the program itself replaces the whole buffer
        return True
    if options.use_generic_reinplacer:
        return _in_place_by_new_rule(buffer, writes, options)
    return _in_place_by_old_rule(writes, users, places, options)


def copied_inputs(trace, places, options):
    """The writes to each input that is copied, by the input's position."""
    positions = defaultdict(list)
    for position, value in enumerate(trace.inputs):
        if isinstance(value, torch.Tensor) and on_card(value):
            positions[memory_of(value)].append(position)

    writes = defaultdict(list)
    users = defaultdict(list)
    for op in trace.ops:
        for memory in {memory_of(tensor) for tensor in op.written}:
            writes[memory].append(op)
        if op.computes:
            for memory in {memory_of(tensor) for tensor in op.inputs}:
                users[memory].append(op)

    copied = {}
    for memory, sharing in positions.items():
        if not writes[memory]:
            continue
        buffer = trace.inputs[sharing[0]]
        # Inputs that share memory become views of one base.
        if len(sharing) > 1 or not _stays_in_place(buffer, writes[memory], users[memory], places, options):
            copied[sharing[0]] = writes[memory]
    return copied
