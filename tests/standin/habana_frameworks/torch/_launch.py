"""Runs a graph as Dynamo traced it, and books what its plan says a card would have done."""

import time

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from . import _findings

counts = {
    "graphs": 0,
    "recipes": 0,
    "recipe_ops": 0,
    "graph_calls": 0,
    "graph_seconds": 0.0,
    "hidden_uploads": 0,
    "buffer_copies": 0,
    "buffer_copy_bytes": 0,
    "shared_scratch": 0,
    "collective_views": 0,
    # The device counts the rest of these:
    "eager_recipes": 0,
    "flops": 0,
}
_set_in_graph = torch.ops.standin.set_in_graph.default
_swap_graph_ops = torch.ops.standin.swap_graph_ops.default
_note_events = torch.ops.standin.note.default
_overwrite_scratch = torch.ops.standin.overwrite_scratch.default


def _outside_graph(target):
    """The body of an opaque op is host work: its ops are eager, and it may launch graphs of its own."""

    def opaque_op(*args, **kwargs):
        started = time.perf_counter()
        _set_in_graph(False)
        try:
            return target(*args, **kwargs)
        finally:
            _set_in_graph(True)
            counts["graph_seconds"] -= time.perf_counter() - started

    return opaque_op


def _recipe_key(inputs):
    """Symbolic sizes are inputs too, and count by their values."""
    return tuple((x.shape, x.dtype, x.storage_offset()) if isinstance(x, torch.Tensor) else x for x in inputs)


class CompiledGraph:
    def __init__(self, module, plan):
        self.module = module
        self.plan = plan
        self.events = "H" * len(plan.hidden_uploads) + "G" * plan.pieces + "E" * plan.eager_ops
        self.seen = set()
        self.overwritten = []  # in the running launch: (weak reference to the memory, description)
        for node in plan.opaque_nodes:
            node.target = _outside_graph(node.target)
        for scratch, description in plan.scratch.items():
            with module.graph.inserting_after(scratch.last_use):
                module.graph.call_function(self._overwriter(description), (scratch.value,))
        module.recompile()

    def launch(self, *inputs):
        started = time.perf_counter()
        outer_ops = _swap_graph_ops(0)
        was_in_graph = _set_in_graph(True)
        is_new = False
        try:
            is_new = self._book_recipes(inputs)
            self._book_launch(inputs)
            return self.module.forward(*inputs)
        finally:
            _set_in_graph(was_in_graph)
            ops = _swap_graph_ops(outer_ops)
            if is_new:
                counts["recipe_ops"] += ops
            self._book_shared_scratch()
            counts["graph_seconds"] += time.perf_counter() - started

    def _overwriter(self, description):
        def overwrite_scratch(tensor):
            _overwrite_scratch(tensor)
            self.overwritten.append((StorageWeakRef(tensor.untyped_storage()), description))

        return overwrite_scratch

    def _book_recipes(self, inputs):
        key = _recipe_key(inputs)
        if key in self.seen:
            return False
        self.seen.add(key)
        counts["recipes"] += self.plan.pieces
        counts["eager_recipes"] += self.plan.eager_ops
        return True

    def _book_launch(self, inputs):
        plan = self.plan
        _note_events(self.events)
        counts["graph_calls"] += plan.pieces
        counts["hidden_uploads"] += len(plan.hidden_uploads)
        counts["collective_views"] += len(plan.collective_views)
        for description in (*plan.hidden_uploads, *plan.collective_views):
            _findings.note(description)
        for position, description in plan.buffer_copies.items():
            counts["buffer_copies"] += 1
            counts["buffer_copy_bytes"] += inputs[position].nbytes
            _findings.note(description)
        for name, description in plan.cpu_fallbacks:
            _findings.note_fallback(name, description)
        _findings.note_unknown(plan.unknown_ops)

    def _book_shared_scratch(self):
        """The graph has let go of its intermediates, so one that still lives belongs to someone else too."""
        while self.overwritten:
            memory, description = self.overwritten.pop()
            if not memory.expired():
                counts["shared_scratch"] += 1
                _findings.note(description)
