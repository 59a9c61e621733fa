"""A real start, for the figures that `vllm-gaudi plan` foretells."""

import gc
from unittest import mock

from vllm import LLMEngine
from vllm.usage.usage_lib import UsageContext

from vllm_gaudi.cli.arguments import read_serve_flags
from vllm_gaudi.plugin.worker.worker import GaudiWorker
from vllm_gaudi.runner import warmup


class MeasuredWorker(GaudiWorker):
    def _build_models(self):
        models = super()._build_models()
        gc.collect()
        self.weights_bytes = self.hardware.hpu.memory_allocated()
        return models

    def compile_or_warm_up_model(self):
        with mock.patch.object(warmup, "run_shape") as shapes, mock.patch.object(warmup, "run_launch") as towers:
            times = super().compile_or_warm_up_model()
        self.shapes = shapes.call_count + towers.call_count
        return times

    def figures(self):
        return self.weights_bytes, self.shapes


def figures_of(*flags):
    """Compiled, and measured by the stand-in. Warm-up's steps are counted instead of run."""
    engine_args, _ = read_serve_flags(list(flags))
    engine_args.worker_cls = f"{__name__}.MeasuredWorker"
    engine = LLMEngine.from_engine_args(engine_args, UsageContext.OPENAI_API_SERVER)
    weights, shapes = zip(*engine.collective_rpc("figures"), strict=True)
    engine.engine_core.shutdown()
    tokens = engine.vllm_config.cache_config.kv_cache_size_tokens or 0
    return {"weights_bytes": max(weights), "shapes": max(shapes), "kv_cache_tokens": tokens}
