"""The "hpu_backend" compiler: runs graphs as traced, and counts what a card would have to compile.

A graph is one Dynamo trace. A recipe is one graph at one set of input shapes and storage offsets.
"""

import contextlib
import time
import types

import torch

counts = {"graphs": 0, "recipes": 0, "graph_calls": 0, "graph_seconds": 0.0, "fused_flops": 0}
_COMPILABLE = {"aten", "prims", "hpu", "_c10d_functional"}
_COUNTERS = ("eager_ops", "eager_recipes", "copies_to_device", "reads_to_host", "stalls", "flops")
_set_in_graph = torch.ops.standin.set_in_graph.default


def snapshot():
    totals = {**counts, **dict(zip(_COUNTERS, torch.ops.standin.counters(), strict=True))}
    totals["flops"] += totals.pop("fused_flops")
    return totals


@contextlib.contextmanager
def recording():
    """Yields an object whose `events` afterwards holds a letter per event; ledger.h has the key."""
    record = types.SimpleNamespace(events="")
    torch.ops.standin.swap_record(True)
    try:
        yield record
    finally:
        record.events = torch.ops.standin.swap_record(False)


def _opaque(op):
    """The card's compiler cannot see into a custom op: its body runs eagerly and cuts the graph in two."""

    def opaque_op(*args, **kwargs):
        counts["graph_calls"] += 1
        started = time.perf_counter()
        _set_in_graph(False)
        try:
            return op(*args, **kwargs)
        finally:
            _set_in_graph(True)
            counts["graph_seconds"] -= time.perf_counter() - started

    return opaque_op


def _is_opaque(target):
    packet = getattr(target, "overloadpacket", target)
    return isinstance(packet, torch._ops.OpOverloadPacket) and (
        packet._qualified_op_name.split("::")[0] not in _COMPILABLE
    )


@torch._dynamo.register_backend(name="hpu_backend")
def hpu_backend(graph, example_inputs, options=None, mode=None):
    symbolic = any(isinstance(x, torch.SymInt) for x in example_inputs)
    if symbolic and not (options or {}).get("force_static_compile"):
        raise TypeError("a graph with symbolic shapes needs the option force_static_compile")
    counts["graphs"] += 1
    opaque = [node for node in graph.graph.nodes if _is_opaque(node.target)]
    for node in opaque:
        node.target = _opaque(node.target)
    graph.recompile()
    seen = set()

    def run(*inputs):
        started = time.perf_counter()
        key = tuple((x.shape, x.dtype, x.storage_offset()) if isinstance(x, torch.Tensor) else x for x in inputs)
        if key not in seen:
            seen.add(key)
            counts["recipes"] += 1 + len(opaque)
        counts["graph_calls"] += 1
        _set_in_graph(True)
        try:
            return graph.forward(*inputs)
        finally:
            _set_in_graph(False)
            counts["graph_seconds"] += time.perf_counter() - started

    return run
