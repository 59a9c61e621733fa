"""The "hpu_backend" compiler, and what tests and benchmarks may ask the stand-in.

A graph is one Dynamo trace. A recipe is one piece of a graph at one set of input shapes, offsets and symbolic sizes.
"""

import contextlib
import types

import torch

from ._findings import clear_findings, fallbacks, findings, unknown_ops
from ._launch import CompiledGraph, counts
from ._rules.options import read_options
from ._rules.plan import make_plan

__all__ = ["clear_findings", "findings", "hpu_backend", "recording", "snapshot", "unknown_ops"]

_DEVICE_COUNTERS = (
    "eager_ops",
    "eager_recipes",
    "copies_to_device",
    "reads_to_host",
    "stalls",
    "flops",
    "bytes",
    "heavy_bytes",
    "steps_run_ahead",
)


def snapshot():
    totals = dict(counts)
    for name, value in zip(_DEVICE_COUNTERS, torch.ops.standin.counters(), strict=True):
        totals[name] = totals.get(name, 0) + value
    totals["cpu_fallbacks"] = fallbacks().total()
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


@torch._dynamo.register_backend(name="hpu_backend")
def hpu_backend(graph, example_inputs, options=None, mode=None):
    options = read_options(options or {})
    symbolic = any(isinstance(x, torch.SymInt) for x in example_inputs)
    if symbolic and not options.force_static_compile:
        raise TypeError("a graph with symbolic shapes needs the option force_static_compile")
    compiled = CompiledGraph(graph, make_plan(graph, options))
    counts["graphs"] += 1
    return compiled.launch
