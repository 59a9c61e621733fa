"""Applies all rules to a graph, and says what each of its launches would cost on a card."""

from dataclasses import dataclass

import torch

from .collectives import views_into_collectives
from .dtypes import Support, name_of
from .pieces import number_pieces
from .placement import CUTTING, Place, dtype_of, place_ops, support_of
from .scratch import find_scratch
from .trace import source_line, trace_ops
from .uploads import uploaded_arguments
from .writes import copied_inputs


@dataclass
class Plan:
    pieces: int
    eager_ops: int
    opaque_nodes: set
    hidden_uploads: list  # a description of each
    cpu_fallbacks: list  # (op, description)
    buffer_copies: dict  # descriptions, by the position of the input
    scratch: dict  # what to say of each, should its memory turn out to be shared
    unknown_ops: set
    collective_views: list  # a description of each


def _at(op):
    line = source_line(op.node)
    return f" at {line}" if line else ""


def _describe(value):
    if not isinstance(value, torch.Tensor):
        return "a symbolic size"
    sizes = [size.node.hint if isinstance(size, torch.SymInt) else size for size in value.shape]
    return f"{name_of(value.dtype)}{sizes}"


def _refuse_eager_ops(trace, places, hidden_uploads):
    eager = [f"{op.full_name}{_at(op)}" for op in trace.ops if places[op] in CUTTING]
    returned = {id(tensor) for tensor in trace.outputs}
    for op in trace.ops:
        if op.is_view and op.name != "alias" and any(id(tensor) in returned for tensor in op.outputs):
            eager.append(f"{op.full_name}{_at(op)}, a view that leaves the graph")
    if eager or hidden_uploads:
        raise AssertionError(f"use_eager_fallback is off, but these would run eagerly: {eager + hidden_uploads}")


def make_plan(module, options):
    trace = trace_ops(module)
    places = place_ops(trace, options)

    def placed(*wanted):
        return [op for op in trace.ops if places[op] in wanted]

    hidden_uploads = [
        f"hidden upload: {op.target} takes {_describe(value)} from the host{_at(op)}"
        for op in trace.ops
        for value in uploaded_arguments(op, places[op], options)
    ]
    if not options.use_eager_fallback:
        _refuse_eager_ops(trace, places, hidden_uploads)

    buffer_copies = {}
    for position, writes in copied_inputs(trace, places, options).items():
        written_by = ", ".join(f"{op.full_name}{_at(op)}" for op in writes)
        buffer_copies[position] = f"buffer copy: {_describe(trace.inputs[position])}, written by {written_by}"

    scratch = find_scratch(trace, places) if options.enable_synapse_input_reuse else []
    return Plan(
        pieces=len(set(number_pieces(trace, places).values())),
        eager_ops=len(placed(Place.EAGER, Place.CPU)),
        opaque_nodes={op.node for op in placed(Place.OPAQUE)},
        hidden_uploads=hidden_uploads,
        cpu_fallbacks=[
            (op.name, f"CPU fallback: {op.full_name} on {dtype_of(op)}{_at(op)}") for op in placed(Place.CPU)
        ],
        buffer_copies=buffer_copies,
        scratch={
            each: f"shared scratch: {each.holder.full_name}{_at(each.holder)} keeps memory that a recipe may overwrite"
            for each in scratch
        },
        unknown_ops={
            f"{op.full_name} on {dtype_of(op)}" for op in placed(Place.RECIPE) if support_of(op) is Support.UNKNOWN
        },
        collective_views=[
            f"view into a collective: {view.full_name}{_at(view)}, of the result of {maker.full_name}"
            for view, maker in views_into_collectives(trace, places)
        ],
    )
