"""Mixed into the worker, to report from inside it."""

import gc

import psutil

from tests.support.devices import REAL_CARD, load_bridge
from vllm_gaudi.compile.compiler import traces

PROBE = "tests.support.probe.Probe"


class Probe:
    def compiled(self):
        """Dynamo's traces and, on the stand-in, what a card would have compiled. Not the plugin's own count."""
        if self.hardware.type == "cpu" or REAL_CARD:
            return {"graphs": traces()}
        counts = load_bridge()._compile.snapshot()
        return {"graphs": traces(), "shapes": counts["recipes"] + counts["eager_recipes"]}

    def memory_in_use(self):
        gc.collect()
        device = 0 if self.hardware.type == "cpu" else self.hardware.hpu.memory_allocated()
        return {"device": device, "host": psutil.Process().memory_info().rss, "requests": len(self.read_plan.requests)}
