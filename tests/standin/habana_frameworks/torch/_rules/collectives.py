"""A view that enters a collective is made real first, and written back afterwards. Each is a recipe of its own."""

from .placement import Place
from .trace import memory_of


def views_into_collectives(trace, places):
    """Pairs of a view op and the op whose result it views, where that result has reached a collective as the view."""
    makers = {}
    last_views = {}
    found = []
    for op in trace.ops:
        if places[op] is Place.EAGER and op.name == "all_reduce":
            view = last_views.get(id(op.inputs[0]))
            maker = makers.get(memory_of(op.inputs[0]))
            if view and maker:
                found.append((view, maker))
        for tensor in op.outputs:
            if op.is_view:
                last_views[id(tensor)] = op
            else:
                makers.setdefault(memory_of(tensor), op)
    return found
