"""Builds LoRA, and keeps the adapters that a worker has read.

A request names one by its fingerprint; see `frontend.adapters`.
"""

import threading
from collections.abc import Iterable
from concurrent.futures import Future
from pathlib import Path

from vllm.config import VllmConfig
from vllm.distributed import get_pp_group
from vllm.lora.utils import get_adapter_absolute_path
from vllm.model_executor.models.interfaces import supports_lora
from vllm.v1.core.sched.output import SchedulerOutput

from vllm_gaudi.errors import StartupError, unsupported
from vllm_gaudi.features.lora.adapter import Adapter, Fitted, Fitter
from vllm_gaudi.features.lora.linear import FEW_SLOTS, SlotSpace
from vllm_gaudi.features.lora.peft_files import AdapterError, read_saved
from vllm_gaudi.features.lora.slots import AdapterSlots, Holders
from vllm_gaudi.plugin.adopt.lora.experts import adapt_experts
from vllm_gaudi.plugin.adopt.lora.linear import add_low_ranks, widen_like_target
from vllm_gaudi.plugin.adopt.lora.names import layer_naming, on_other_stages, renaming
from vllm_gaudi.plugin.adopt.lora.room import Room
from vllm_gaudi.plugin.adopt.lora.tables import Tables
from vllm_gaudi.plugin.compat.settled import dtype_of, present
from vllm_gaudi.plugin.compat.version import Arrival
from vllm_gaudi.plugin.features.feature import Assembly, Feature, Setup
from vllm_gaudi.plugin.features.replicas import Replicas
from vllm_gaudi.sampling.prompt_logprobs import POSITIONS_PER_LAUNCH
from vllm_gaudi.step.types import Request


class Lora(Feature):
    doing = "making room for adapters"
    memory_advice = "Lower --max-loras or --max-lora-rank, or name fewer --lora-target-modules"

    @staticmethod
    def is_on(config: VllmConfig) -> bool:
        return config.lora_config is not None

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        asked = present(setup.config.lora_config)
        # Gathering doubles the layers' shapes, so it must at least halve their work.
        gathers = setup.compiler.device.kernels.gathered_adapters and asked.max_loras >= 2 * FEW_SLOTS
        space = SlotSpace(asked.max_loras, asked.max_lora_rank, dtype_of(setup.config.model_config), gathers)
        rows = setup.config.scheduler_config.max_num_seqs
        # No step has more tokens, and the head never scores more at once.
        most_tokens = setup.config.scheduler_config.max_num_batched_tokens + POSITIONS_PER_LAUNCH
        most_tokens += (rows + 1) * (1 + setup.config.num_speculative_tokens)
        room = Room(space, asked.target_modules, most_tokens, setup.compiler)
        self._holders = _make_room(setup, room)
        self._slots = AdapterSlots(self._holders, space, rows, setup.compiler.device)
        self._slots.warm_up()
        self.library = AdapterLibrary(Fitter(room.targets, space))

    def build(self, assembly: Assembly) -> None:
        assembly.parts.append(self._slots)
        if table_slots := self._holders.table_slots:
            assembly.around_logits = table_slots.noting_picks

    def before_step(self, scheduled: SchedulerOutput) -> None:
        self.library.let_go(scheduled.finished_req_ids)

    def attach(self, request: Request, arrival: Arrival) -> Request:
        if not arrival.lora_request:
            return request
        return request.with_attached(self.library.hold(request.id, arrival.lora_request.lora_int_id))


def _make_room(setup: Setup, room: Room) -> Holders:
    model = setup.model
    config = setup.config
    is_fit = supports_lora(model)
    if not is_fit:
        raise unsupported(f"LoRA for {type(model).__name__}, which vLLM does not declare fit for it,")
    add_low_ranks(model, room)
    if setup.draft_model:
        widen_like_target(setup.draft_model, room)
    stack_count = len(room.low_ranks)

    room.targets.layer_of = layer_naming(model)
    expert_rank = getattr(config.lora_config, "max_expert_lora_rank", None) or room.space.rank
    are_shared = Replicas.is_on(config)  # by replicas, each of which has its own slots
    experts = {} if are_shared else adapt_experts(model, room, expert_rank, setup.settings.expert_adapters)

    tables = Tables(model, setup.draft_model, room, setup.settings.trained_tables)
    is_last = get_pp_group().is_last_rank
    if config.model_config.head_dtype == config.model_config.dtype:  # or vLLM scores with a table's weight itself
        tables.adapt_embeddings()
        is_normed = getattr(config.model_config.hf_text_config, "norm_head", False)  # as it is loaded
        if is_last and not is_normed:
            tables.adapt_head()

    if not (room.low_ranks or experts or config.parallel_config.pipeline_parallel_size > 1):
        raise StartupError("No layer of this model can take an adapter, within --lora-target-modules.")
    room.targets.rename = renaming(model, room.targets.linear)
    room.targets.is_elsewhere = on_other_stages(model, has_head=is_last)
    table_slots = tables.slots if len(room.low_ranks) > stack_count else None
    return Holders(room.low_ranks, experts, tables.whole_tables, table_slots)


class AdapterLibrary:
    _reading: Future[Fitted | str]

    def __init__(self, fit: Fitter) -> None:
        self._fit = fit
        self.loaded: dict[int, Adapter] = {}
        self._held: dict[str, Adapter] = {}  # by unfinished request

    def start_reading(self, path: str) -> None:
        """It reads on a thread, since a download or a large file would hold up every step."""
        reading = self._reading = Future[Fitted | str]()
        threading.Thread(target=lambda: reading.set_result(self.read(path)), name="adapter", daemon=True).start()

    def collect(self, wait: bool) -> int | str | None:
        """Gives the fingerprint of what was read, what is wrong with it, or None while it is still being read."""
        if not (wait or self._reading.done()):
            return None
        fitted = self._reading.result()
        if isinstance(fitted, str):
            return fitted
        try:
            adapter = fitted.checked()
        except AdapterError as error:
            return str(error)
        self._reading = Future[Fitted | str]()  # a faster rank is asked again, and need not check again
        self._reading.set_result(Fitted(adapter, {}))
        self.loaded.setdefault(adapter.fingerprint, adapter)
        return adapter.fingerprint

    def read(self, path: str) -> Fitted | str:
        """It returns what is wrong, since raising would leave the other ranks' answers unread."""
        try:
            return self._fit(read_saved(Path(get_adapter_absolute_path(path))))
        except AdapterError as error:
            return str(error)
        except Exception as error:
            return f"reading it raised {type(error).__name__}: {error}"

    def drop(self, fingerprints: Iterable[int]) -> None:
        for fingerprint in fingerprints:
            self.loaded.pop(fingerprint, None)

    def hold(self, request_id: str, fingerprint: int) -> Adapter:
        """The front end may be done with a request that the scheduler still resumes."""
        if request_id not in self._held:
            self._held[request_id] = self.loaded[fingerprint]
        return self._held[request_id]

    def let_go(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids:
            self._held.pop(request_id, None)
