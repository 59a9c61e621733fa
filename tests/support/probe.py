"""Mixed into the worker, to report from inside it."""

import ctypes
import gc
import threading

import psutil
import torch

from tests.support.devices import REAL_CARD, load_bridge
from vllm_gaudi.compile.compiler import count_traces
from vllm_gaudi.compile.region import Region
from vllm_gaudi.model.residual import ZeroResidual
from vllm_gaudi.plugin.features.lora import Lora
from vllm_gaudi.plugin.features.pipeline import Pipeline
from vllm_gaudi.plugin.platform.local_workers import local_workers
from vllm_gaudi.runner.warmup import every_shape

PROBE = "tests.support.probe.Probe"


class Probe:
    def compiled(self):
        """Dynamo's traces and, on the stand-in, what a card would have compiled. Not the plugin's own count.

        It fails if the stand-in has any finding, such as a CPU fallback or a hidden upload.
        """
        if self.hardware.type == "cpu" or REAL_CARD:
            return {"graphs": count_traces()}
        assert load_bridge()._compile.findings() == [], load_bridge()._compile.findings()
        counts = load_bridge()._compile.snapshot()
        return {"graphs": count_traces(), "shapes": counts["recipes"] + counts["eager_recipes"]}

    def regions(self):
        """How often each layer's launch was replayed, and how many stand behind the zero-residual wrapper."""
        forwards = [vars(module).get("forward") for module in self.model.modules()]
        wrapped = [forward.inner for forward in forwards if isinstance(forward, ZeroResidual)]
        layers = [forward for forward in (*wrapped, *forwards) if isinstance(forward, Region)]
        return {
            "replayed": [layer.replayed_calls for layer in layers],
            "wrapped": len(wrapped),
            "in_vllms_code": not type(self.model).__name__.startswith("Transformers"),  # or it has no residual
        }

    def recipes_not_warmed(self):
        every_recipe = {recipe for family in every_shape(self.runner) for shape in family for recipe in shape.recipes()}
        return sorted(map(str, every_recipe - self.runner.monitor.recipes))

    def local_workers(self):
        return local_workers(self.vllm_config)

    def adapters_held(self):
        return len(self.features[Lora].library.loaded)

    def hide_adapters_from_later_replicas(self):
        if self.vllm_config.parallel_config.data_parallel_index:
            self.features[Lora].library.read = lambda path: "its files are on another machine"

    def takes_part_in_sending_tokens(self):
        return torch.distributed.get_rank(self.features[Pipeline].link._token_group) >= 0

    def break_the_first_stage(self):
        if self.features[Pipeline].link.is_first:
            self.runner.forward = None

    def break_the_second_rank(self):
        if self.rank == 1:
            self.runner.forward = None

    def hang_in_the_next_step(self):
        self.runner.forward = lambda batch: threading.Event().wait()

    def memory_in_use(self):
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # the worker has glibc keep what it frees
        device = 0 if self.hardware.type == "cpu" else self.hardware.hpu.memory_allocated()
        return {
            "device": device,
            "host": psutil.Process().memory_info().rss,
            "requests": len(self.runner.rows.requests),
        }


class BrokenSecondRank:
    """In place of `Probe`. The second rank fails in warm-up, while the first waits for it in a collective."""

    def __setattr__(self, name, value):
        if name == "read_plan" and self.rank == 1:
            self.runner.forward = lambda batch: {}["the second rank is broken"]
        object.__setattr__(self, name, value)
