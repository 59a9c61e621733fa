"""Defines the worker that vLLM's executors drive: one per card."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TypeVar

import torch
from torch import nn
from vllm.compilation.cuda_graph import CUDAGraphStat
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.profiler.wrapper import TorchProfilerWrapper
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.outputs import DraftTokenIds, KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.device.bridge import bridge_version
from vllm_gaudi.device.choose import open_device
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.log import logger
from vllm_gaudi.plugin.adopt.attention import CachedLayer
from vllm_gaudi.plugin.compat import WorkerMethods, vllm_version
from vllm_gaudi.plugin.features.connector import Connector, Handshakes
from vllm_gaudi.plugin.features.feature import Feature
from vllm_gaudi.plugin.features.images import Images
from vllm_gaudi.plugin.features.lora import Lora
from vllm_gaudi.plugin.features.pooling import Pooling
from vllm_gaudi.plugin.features.replicas import Replicas
from vllm_gaudi.plugin.features.speculation import Speculation
from vllm_gaudi.plugin.features.speech import Speech
from vllm_gaudi.plugin.frontend.metrics import WorkerState, to_stats
from vllm_gaudi.plugin.platform import environment
from vllm_gaudi.plugin.platform.speculation import say_how_to_keep_the_delay
from vllm_gaudi.plugin.worker import assemble, memory
from vllm_gaudi.plugin.worker.cache_groups import require_same_groups
from vllm_gaudi.plugin.worker.failures import ending_on_error, ending_soon_on_error
from vllm_gaudi.plugin.worker.signals import let_the_engine_stop_first
from vllm_gaudi.plugin.worker.sleep import Sleeper
from vllm_gaudi.plugin.worker.translate import DelayedOutput, PlanReader, to_output
from vllm_gaudi.plugin.worker.weights import Weights
from vllm_gaudi.runner.quick_warmup import QuickWarmup
from vllm_gaudi.runner.warmup import every_shape, warm_up
from vllm_gaudi.step.types import GrammarMask, StepResult

SomeFeature = TypeVar("SomeFeature", bound=Feature)
_STEPS = ("execute_model", "sample_tokens", "take_draft_token_ids", "continue_warm_up", "execute_dummy_batch")
_SECONDS_BETWEEN_STATES = 5  # asking for the free memory takes longer than a step's own host work should


class GaudiWorker(WorkerMethods, WorkerBase):
    """The methods are in the order that vLLM calls them."""

    attention_layers: Mapping[str, CachedLayer]
    profiler: TorchProfilerWrapper | None = None
    quick_warmup: QuickWarmup | None = None
    software = ""  # Gaudi's version, on a card
    warmup_seconds = 0.0
    next_state_report = 0.0
    scheduler_has_drafts = False  # those of the step that is sampled next

    def init_device(self) -> None:
        self.settings = current_settings()
        self.current_platform.choose()
        if self.current_platform.device_type == "hpu":
            environment.assign_card(self.vllm_config, self.local_rank)
        self.hardware = open_device(self.settings)
        self.device = torch.device(self.hardware.type)
        if self.hardware.generation:
            self.software = bridge_version() or ""
            logger.info("The card is a %s, with Gaudi software %s.", self.hardware.generation, self.software)
        parallel = self.parallel_config
        environment.keep_ranks_on_loopback(parallel)
        timeout = parallel.distributed_timeout_seconds and timedelta(seconds=parallel.distributed_timeout_seconds)
        init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.hardware.collectives,
            timeout or None,
        )
        ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        set_random_seed(self.model_config.seed)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        models = self._build_models()
        self.model = models.target
        self.sleeper = Sleeper(models, self.vllm_config, self.hardware, self.settings)
        self.attention_layers = models.cached_layers()
        self.runner, features = assemble.build_runner(models, self.vllm_config, self.hardware, self.settings)
        self.features: dict[type[Feature], Feature] = {type(feature): feature for feature in features}
        self.connector = next((feature for feature in features if isinstance(feature, Connector)), None)
        self.read_plan = PlanReader(features)
        if self.vllm_config.speculative_config and self.settings.delayed_sampling and self.rank == 0:
            say_how_to_keep_the_delay(self.vllm_config)
        fused = [name for name, used in vars(self.hardware.kernels).items() if used is True]
        logger.info("Running on %s; fused kernels: %s.", self.hardware.type, ", ".join(fused) or "none")

    def feature(self, kind: type[SomeFeature]) -> SomeFeature:
        found = self.features[kind]
        assert isinstance(found, kind)
        return found

    def _build_models(self) -> assemble.Models:
        return assemble.build_models(self.vllm_config, self.hardware, self.settings)

    def determine_available_memory(self) -> int:
        with ending_soon_on_error(self.rank):
            return self._divide_memory()

    def _divide_memory(self) -> int:
        """Allocates any snapshots, and gives the bytes that are left for the KV cache."""
        division = memory.divide(self.runner, self.vllm_config, self.settings)
        state = self.runner.cache.state
        if state and division.snapshots:
            with (
                torch.inference_mode(),
                memory.out_of_memory(self.hardware, "allocating snapshots", memory.CACHE_FLAGS),
            ):
                state.allocate_snapshots(state.snapshot_count + division.snapshots)
        return division.cache_bytes

    def utilization_as_intels(self) -> float | None:
        return memory.utilization_as_intels(self.hardware, self.vllm_config)

    def update_max_model_len(self, max_model_len: int) -> None:
        """`--max-model-len auto` has found how much fits, so longer contexts need no warm-up."""
        self.model_config.max_model_len = max_model_len
        self.runner.buckets.shorten(max_model_len)

    @torch.inference_mode()
    def initialize_from_config(self, kv_cache_config: KVCacheConfig) -> None:
        require_same_groups(self.runner.cache.groups, self.attention_layers, kv_cache_config)
        self.kv_cache_config = kv_cache_config
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        with memory.out_of_memory(self.hardware, "allocating the KV cache", memory.CACHE_FLAGS):
            self.runner.cache.allocate(kv_cache_config.num_blocks)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        started = time.perf_counter()
        if self.connector:
            self.connector.require_room(self.kv_cache_config, memory.free_host_share(Cpu(), self.vllm_config))
            self.connector.open(self.kv_cache_config)
        logger.info("Buckets: %s.", self.runner.buckets)
        self.runner.monitor.recipes.clear()  # what ran so far had another cache, so it has other recipes
        if self.settings.skip_warmup:
            logger.warning("VLLM_SKIP_WARMUP is set, so requests will wait for compiles.")
        else:
            with ending_soon_on_error(self.rank):
                self._warm_up()
        self.runner.monitor.start(strict=self.settings.full_warmup)
        if self.parallel_config.world_size > 1:
            for name in _STEPS:
                setattr(self, name, ending_on_error(getattr(self, name)))
        let_the_engine_stop_first(self.vllm_config.shutdown_timeout)
        self.warmup_seconds = time.perf_counter() - started
        return CompilationTimes(language_model=self.warmup_seconds, encoder=0.0)

    def _warm_up(self) -> None:
        if self.settings.quick_warmup and self.hardware.compiles_per_shape:
            self.quick_warmup = QuickWarmup(self.runner)
        families = self.quick_warmup.coarse if self.quick_warmup else every_shape(self.runner)
        with memory.out_of_memory(self.hardware, "warming up", memory.CACHE_FLAGS):
            warm_up(self.runner, families, show_progress=self.rank == 0)
            for feature in self.features.values():
                feature.after_warm_up(self.runner, families[-1][0])
        if self.quick_warmup:
            self.quick_warmup.start()

    def count_snapshots(self) -> int:
        """A stage of a pipeline that has no state layer sets no limit of its own.

        Under an external launcher each rank has a scheduler, which asks that rank alone.
        """
        state = self.runner.cache.state
        return assemble.least_of_ranks(state.snapshot_count if state else self.runner.cache.pages)

    def get_kv_connector_handshake_metadata(self) -> Handshakes | None:
        return self.connector.handshakes() if self.connector else None

    def get_supported_tasks(self) -> tuple[str, ...]:
        if Speech in self.features:
            return ("transcription",)
        return self.feature(Pooling).on_host.tasks if Pooling in self.features else ("generate",)

    def may_take_long_steps(self) -> bool:
        """Says whether a sound step can take minutes, as one does that compiles or runs on the CPU."""
        return self.settings.skip_warmup or not self.runner.has_known_sizes or self.hardware.type == "cpu"

    def execute_model(self, scheduler_output: SchedulerOutput) -> ModelRunnerOutput | DelayedOutput | None:
        if self.profiler:
            self.profiler.step()
        launched = self.runner.execute_model(self.read_plan(scheduler_output))
        if not launched:
            return to_output(StepResult([], []), None, self._advance_transfers(is_idle=True))
        return self.sample_tokens(None) if Pooling in self.features else None  # vLLM asks those for no sample

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> DelayedOutput:
        grammar = self._grammar_mask(grammar_output) if grammar_output else None
        self.scheduler_has_drafts = False
        finish = self.runner.sample_tokens(grammar)
        return DelayedOutput(finish, self._take_stats(), self._advance_transfers(is_idle=False))

    def _advance_transfers(self, is_idle: bool) -> KVConnectorOutput | None:
        return self.connector.after_step(is_idle) if self.connector else None

    def _finish_transfers(self) -> None:
        if self.connector:
            self.connector.finish_all()

    def _grammar_mask(self, grammar_output: GrammarOutput) -> GrammarMask:
        # vLLM would not tell a grammar of the tokens that follow the end of reasoning within one step.
        has_reasoning = bool(self.vllm_config.structured_outputs_config.reasoning_parser)
        return GrammarMask(
            request_ids=grammar_output.structured_output_request_ids,
            bits=grammar_output.grammar_bitmask,
            follows_drafts=self.scheduler_has_drafts and not has_reasoning,
            has_all_drafts=vllm_version.gives_masks_for_all_drafts,
        )

    def take_draft_token_ids(self) -> DraftTokenIds:
        """vLLM asks after every step without the delay. With it, it asks only before a step whose grammars wait."""
        self.scheduler_has_drafts = True
        drafts = self.feature(Speculation).verifier.latest_drafts.by_request_id()
        return DraftTokenIds(list(drafts), list(drafts.values()))

    def update_adapters(self, path: str | None, unused: list[int]) -> None:
        """Drops the unused adapters, and starts to read a new one; see `frontend.adapters`."""
        library = self.feature(Lora).library
        library.drop(unused)
        if path:
            library.start_reading(path)

    def collect_adapter(self, wait: bool = False) -> int | str | None:
        return self.feature(Lora).library.collect(wait)

    def continue_warm_up(self) -> tuple[bool, CUDAGraphStat]:
        """Compiles one shape that a quick warm-up has left, and says whether that was all; see `idle_warmup`."""
        if self.quick_warmup:
            with memory.out_of_memory(self.hardware, "warming up", memory.CACHE_FLAGS):
                self.quick_warmup.compile_next()
        return self._warmup_progress() == 1, self._take_stats()

    def _warmup_progress(self) -> float:
        return self.quick_warmup.progress if self.quick_warmup else 1.0

    def _take_stats(self) -> CUDAGraphStat:
        return to_stats(self.runner.monitor.take_totals(), self._warmup_progress(), self._state_if_due())

    def _state_if_due(self) -> WorkerState | None:
        if time.monotonic() < self.next_state_report:
            return None
        self.next_state_report = time.monotonic() + _SECONDS_BETWEEN_STATES
        free, total = self.hardware.memory()
        return WorkerState(
            self.hardware.type, self.hardware.generation, self.software, total - free, total, self.warmup_seconds
        )

    def profile(self, is_start: bool = True, profile_prefix: str | None = None) -> None:
        config = self.vllm_config.profiler_config
        if config.profiler is None:
            raise RuntimeError("Profiling is off. Start with --profiler-config, as docs/monitoring.md shows.")
        if self.profiler:
            self.profiler.stop()
            self.profiler = None
        if is_start:
            name = f"{profile_prefix or 'gaudi'}_dp{self.parallel_config.data_parallel_index}_rank{self.rank}"
            self.profiler = TorchProfilerWrapper(config, name, self.local_rank, ["CPU"])
            self.profiler.start()
        self.runner.monitor.profiling = is_start

    def why_not_sleep(self, level: int) -> str | None:
        return self.sleeper.why_not_sleep(level)

    def why_not_reload(self) -> str | None:
        return self.sleeper.why_not_reload()

    def sleep(self, level: int = 1) -> None:
        self._finish_transfers()
        self.sleeper.sleep(level)

    def wake_up(self, tags: list[str] | None = None) -> None:
        self.sleeper.wake_up(tags)

    def stage_weights(self, weights: Weights | None, folder: str | None) -> str | None:
        """With `finish_reload`, this is what the engine makes of `reload_weights`."""
        self._finish_transfers()
        return self.sleeper.stage(weights, folder)

    def finish_reload(self, is_taken: bool) -> None:
        self.sleeper.finish(is_taken)

    def get_model(self) -> nn.Module:
        return self.model

    def synchronize_device(self) -> None:
        self.hardware.synchronize()

    def reset_encoder_cache(self) -> None:
        if Images in self.features and (pool := self.feature(Images).pool):
            pool.drop(list(pool.slots_by_key))

    def execute_dummy_batch(self) -> None:
        """Dense data-parallel replicas share no collective, so an idle one has nothing to join."""
        if Replicas in self.features:
            self.feature(Replicas).serve_others()

    def shutdown(self) -> None:
        if self.profiler:
            self.profiler.shutdown()
