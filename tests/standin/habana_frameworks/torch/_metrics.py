"""The bridge's metrics. STANDIN_FALLBACKS names further ops to report as having run on the CPU."""

import contextlib
import os
import types
from collections import Counter

from ._compile import snapshot
from ._findings import fallbacks


def _compiled():
    totals = snapshot()
    return totals["recipes"] + totals["eager_recipes"]


@contextlib.contextmanager
def metric_localcontext(name):
    before = _compiled()
    fallbacks_before = fallbacks()

    def stats():
        if name == "graph_compilation":
            return [("TotalNumber", _compiled() - before), ("TotalTime", 0), ("AvgTime", 0)]
        if name == "cpu_fallback":
            ops = fallbacks() - fallbacks_before + Counter(os.environ.get("STANDIN_FALLBACKS", "").split())
            return [("TotalNumber", ops.total()), ("FallbackOps", dict(ops))]
        raise KeyError(name)

    yield types.SimpleNamespace(stats=stats)
