"""Where each op of a graph runs: in a recipe, or by itself between two recipes."""

import enum
import math

import torch

from .dtypes import Support, deciding_dtype, name_of, support
from .tables import PLACEMENT
from .trace import memory_of, on_card

_COLLECTIVES = ("_c10d_functional", "c10d")


class Place(enum.Enum):
    FREE = enum.auto()  # a view, an allocation or work on the host
    RECIPE = enum.auto()
    EAGER = enum.auto()  # one launch of its own
    CPU = enum.auto()  # eager, and without a kernel
    TRANSFER = enum.auto()  # to or from the host; the device counts it as it happens
    OPAQUE = enum.auto()  # an op that the bridge does not know; the device counts what its body does
    WAIT = enum.auto()  # the end of a collective


CUTTING = (Place.EAGER, Place.CPU, Place.TRANSFER, Place.OPAQUE, Place.WAIT)


def dtype_of(op):
    argument_dtype = name_of(op.inputs[0].dtype) if op.inputs else ""
    result_dtype = name_of(op.outputs[0].dtype) if op.outputs else ""
    return deciding_dtype(op.name, argument_dtype, result_dtype)


def support_of(op):
    """For an op inside a graph, where the bridge first decomposes some ops into others."""
    if op.namespace in PLACEMENT["graph_namespaces"]:
        return Support.CARD
    if op.namespace != "aten":
        return Support.UNKNOWN
    if op.name in PLACEMENT["decomposed"]:
        return Support.CARD
    highest_rank = PLACEMENT["highest_rank"].get(op.name)
    if highest_rank and op.inputs[0].dim() > highest_rank:
        return Support.CPU
    return support(op.name, dtype_of(op))


def _is_transfer(op):
    if op.name == "_local_scalar_dense":
        return True
    return op.name in ("_to_copy", "copy") and not all(on_card(tensor) for tensor in op.inputs + op.outputs)


def _has_odd_index(op):
    return any(index is None or not on_card(index) for index in op.args[1])


def _index_is_eager(op, options):
    if not options.new_rules:
        return True
    one_index_for_each_axis = op.result.dim() == len(op.args[1]) <= 4
    return _has_odd_index(op) and not one_index_for_each_axis


def _is_eager(op, options):
    if op.name in PLACEMENT["always_eager"]:
        return True
    if any(isinstance(argument, float) and math.isnan(argument) for argument in op.args):
        return True
    if op.name == "index":
        return _index_is_eager(op, options)
    if op.name == "index_put":
        return _has_odd_index(op) or sum(index.dtype == torch.bool for index in op.args[1]) > 1
    return False


def _place(op, options):
    if op.is_control_flow:
        return Place.EAGER if op.name in ("cond", "while_loop") else Place.RECIPE
    if op.namespace in _COLLECTIVES:
        return Place.WAIT if op.name == "wait_tensor" else Place.EAGER
    if op.namespace not in ("aten", "prims", *PLACEMENT["graph_namespaces"]):
        return Place.OPAQUE
    if op.name == "permute" and op.result.dtype == torch.int64 and on_card(op.result):
        return Place.EAGER
    if not op.computes:
        return Place.FREE
    if _is_transfer(op):
        return Place.TRANSFER
    if support_of(op) is Support.CPU:
        return Place.CPU
    return Place.EAGER if _is_eager(op, options) else Place.RECIPE


def place_ops(trace, options):
    places = {}
    collected = set()
    for op in trace.ops:
        places[op] = _place(op, options)
        if places[op] is Place.WAIT:
            collected.add(memory_of(op.result))
        # An in-place collective is traced as one that copies its result back. The bridge drops that copy.
        if op.full_name == "aten::copy_" and memory_of(op.inputs[-1]) in collected:
            places[op] = Place.WAIT
    return places
