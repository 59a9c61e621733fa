"""Runs in each worker during a check, and reads the bridge's own counts."""

import contextlib
from collections.abc import Callable

from vllm_gaudi.device.base import Device
from vllm_gaudi.runner.runner import Runner


class WatchedWorker:
    """vLLM mixes this into the worker's class."""

    runner: Runner
    hardware: Device
    continue_warm_up: Callable[[], tuple[bool, object]]

    def start_watching(self) -> None:
        warm = False
        while not warm:  # the bridge cannot tell a quick warm-up's planned compiles from late ones
            warm, _ = self.continue_warm_up()
        self._watching = contextlib.ExitStack()
        self._metrics = {}
        if self.hardware.type == "hpu":
            from habana_frameworks.torch.hpu.metrics import metric_localcontext

            for name in ("graph_compilation", "cpu_fallback"):
                self._metrics[name] = self._watching.enter_context(metric_localcontext(name))

    def stop_watching(self) -> dict[str, object]:
        self.hardware.synchronize()
        with self._watching:
            stats = {name: dict(metric.stats()) for name, metric in self._metrics.items()}
        recipes = stats.get("graph_compilation", {}).get("TotalNumber", 0)
        fallbacks = stats.get("cpu_fallback", {}).get("FallbackOps", ())
        return {
            "compiles": max(recipes, self.runner.monitor.late_compiles),
            "fallbacks": [str(op) for op in fallbacks],
            "has_known_sizes": self.runner.has_known_sizes,
        }
