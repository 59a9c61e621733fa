"""The bridge's metrics. STANDIN_FALLBACKS names ops to report as having run on the CPU."""

import contextlib
import os
import types

from ._compile import snapshot


def _compiled():
    totals = snapshot()
    return totals["recipes"] + totals["eager_recipes"]


@contextlib.contextmanager
def metric_localcontext(name):
    before = _compiled()

    def stats():
        if name == "graph_compilation":
            return [("TotalNumber", _compiled() - before), ("TotalTime", 0), ("AvgTime", 0)]
        if name == "cpu_fallback":
            ops = dict.fromkeys(os.environ.get("STANDIN_FALLBACKS", "").split(), 1)
            return [("TotalNumber", len(ops)), ("FallbackOps", ops)]
        raise KeyError(name)

    yield types.SimpleNamespace(stats=stats)
