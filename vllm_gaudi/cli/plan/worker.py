"""Defines the worker and the executor of a planned start."""

import contextlib
import copy
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch import Tensor, nn
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.models.utils import StageMissingLayer
from vllm.v1.executor.abstract import Executor
from vllm.v1.worker.worker_base import CompilationTimes

from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.cli.plan import ledger
from vllm_gaudi.cli.plan.accounts import Accounts
from vllm_gaudi.cli.plan.card import CardModel, PlannedCard
from vllm_gaudi.cli.plan.known_values import KnownValues
from vllm_gaudi.cli.plan.ranks import as_rank
from vllm_gaudi.config.settings import current_settings
from vllm_gaudi.errors import NoRoomError
from vllm_gaudi.plugin.compat import vllm_version
from vllm_gaudi.plugin.platform.start_failure import refusal_in
from vllm_gaudi.plugin.towers.whole import WholeTower
from vllm_gaudi.plugin.worker import assemble, memory
from vllm_gaudi.plugin.worker.worker import GaudiWorker
from vllm_gaudi.runner.warmup import count_steps, every_shape


class PlanError(RuntimeError):
    """The plan itself has failed, as it may where a model needs values. That says nothing of a real start."""


class PlannedWorker(GaudiWorker):
    hardware: PlannedCard
    weights_bytes = 0
    cache_bytes = 0
    shapes = 0

    def __init__(self, config: VllmConfig, rank: int, card: CardModel) -> None:
        super().__init__(config, local_rank=rank, rank=rank, distributed_init_method="")
        self.settings = current_settings()
        self.hardware = PlannedCard(card, self.settings)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        with (
            set_current_vllm_config(self.vllm_config),
            as_rank(self.rank, self.parallel_config),
            mock.patch.object(WholeTower, "_embed", _with_known_values(WholeTower._embed)),
            self.hardware.ledger,
        ):
            try:
                yield
            except Exception as error:
                is_built = self.weights_bytes > 0  # until then, a model's own code refuses with any kind of error
                if refusal_in(error) is None and (is_built or _is_from_an_op(error)):
                    raise PlanError(f"It needs its weights, so only a start can tell. {error!r}") from error
                raise

    def _build_models(self) -> assemble.Models:
        # vLLM keeps a meta tensor for each weight. Here that would be the weight itself, which could then never go.
        with mock.patch("vllm.model_executor.model_loader.utils.record_metadata_for_reloading"):
            models = super()._build_models()
        _drop_placeholders(models.target)
        for tensor in _tensors_of(models.target):  # `torch.tensor` makes a meta tensor without any op
            self.hardware.ledger.count(tensor)
        for left_out in (module for module in models.target.modules() if isinstance(module, StageMissingLayer)):
            for tensor in _tensors_of(vars(left_out)["module"]):  # which a real start, too, keeps as meta tensors
                self.hardware.ledger.forget(tensor)
        self.weights_bytes = self.hardware.ledger.used
        self._require_room("The weights", 0, memory.WEIGHT_FLAGS)
        return models

    def determine_available_memory(self) -> int:
        """A real stage that fails here ends its process, which in a plan holds all stages and further plans."""
        return self._divide_memory()

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """It gets the configs of all ranks, since no wrapper stands before it."""
        before = self.hardware.ledger.used
        super().initialize_from_config(kv_cache_config[self.rank])
        self.cache_bytes = self.hardware.ledger.used - before

    def accounts(self) -> Accounts:
        layers = state_layers(self.model)
        state = sum(tensor.nbytes for layer in layers for tensor in layer.states + layer.pending)
        snapshots = sum(tensor.nbytes for layer in layers for tensor in layer.snapshots)
        towers = map(self.model.get_submodule, getattr(self.model, "_tower_model_names", ()))
        free, total = self.hardware.memory()
        allowed = int(total * vllm_version.memory_utilization(self.cache_config))
        return Accounts(
            allowed_bytes=allowed,
            weights_bytes=self.weights_bytes,
            state_bytes=state,
            snapshot_bytes=snapshots,
            runner_bytes=total - free - self.weights_bytes - state - snapshots - self.cache_bytes,
            step_bytes=self.hardware.step_bytes,
            kv_cache_bytes=self.cache_bytes,
            unused_bytes=allowed - (total - free) - self.hardware.step_bytes,
            tower_bytes=sum(tensor.nbytes for tensor in set(_tensors_of(nn.ModuleList(towers)))),
            host_bytes=self.connector.host_bytes(self.kv_cache_config) if self.connector else 0,
        )

    def compile_or_warm_up_model(self) -> CompilationTimes:
        step_bytes = self.hardware.step_bytes or memory.largest_step_bytes(self.hardware, self.runner)
        self._require_room("The weights, the KV cache and the largest step", step_bytes, memory.CACHE_FLAGS)
        self.shapes = count_steps(self.runner, every_shape(self.runner))
        return CompilationTimes(language_model=0.0, encoder=0.0)

    def _require_room(self, what: str, further_bytes: int, advice: str) -> None:
        """Raises where a real card would run out of memory."""
        free, total = self.hardware.memory()
        if further_bytes > free:
            needed = (total - free + further_bytes) / memory.GIB
            raise NoRoomError(f"{what} need {needed:.2f} GiB of a card's {total / memory.GIB:.2f}. {advice}.")


def _tensors_of(model: nn.Module | None) -> Iterator[Tensor]:
    """Gives its parameters, buffers, plain attributes and packed weights."""
    for module in model.modules() if model is not None else ():
        packed = getattr(vars(module).get("quant_method"), "matrix", None)
        held = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
        yield from (each for each in (*held, *getattr(packed, "__dict__", {}).values()) if isinstance(each, Tensor))


def _with_known_values(embed: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def embed_and_follow(*args: object) -> Tensor:
        with KnownValues():
            return embed(*args)

    return embed_and_follow


def _is_from_an_op(error: Exception) -> bool:
    return any(frame.f_code.co_filename == ledger.__file__ for frame, _ in traceback.walk_tb(error.__traceback__))


def _drop_placeholders(model: nn.Module) -> None:
    """vLLM's transformers backend may keep the table that it has replaced, which never was on the card."""
    for module in model.modules():
        if tables := getattr(module, "_input_embeddings", None):
            tables.intersection_update(module.modules())


class PlannedExecutor(Executor):
    """It has one worker for each stage of the pipeline: the first rank, which no other exceeds in size."""

    def __init__(self, config: VllmConfig, card: CardModel) -> None:
        super().__init__(config)
        parallel = config.parallel_config
        first_ranks = range(0, parallel.world_size, parallel.tensor_parallel_size)
        self.workers = [PlannedWorker(copy.deepcopy(config), rank, card) for rank in first_ranks]

    def collective_rpc(  # type: ignore[override]
        self, method: str, timeout: None = None, args: tuple = (), kwargs: dict | None = None, **_: object
    ) -> list[object]:
        answers = []
        lacks = []
        for worker in self.workers:
            try:
                with worker.at_work():
                    answers.append(getattr(worker, method)(*args, **(kwargs or {})))
            except NoRoomError as lack:  # a later stage may be fuller still
                lacks.append(lack)
        if lacks:
            raise lacks[0]
        return [answer for answer in answers for _ in range(self.parallel_config.tensor_parallel_size)]

    def _init_executor(self) -> None:
        """No process is started."""

    def check_health(self) -> None:
        """No process can be lost."""
