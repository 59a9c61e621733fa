"""Puts a worker to sleep, wakes it, and gives it other weights. The patch `sleep` has the engine's part."""

import copy
import gc
from collections.abc import Collection

from torch import nn
from vllm.config import VllmConfig

from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.cache.state.layer import state_layers
from vllm_gaudi.config.settings import Settings
from vllm_gaudi.device.base import Device
from vllm_gaudi.device.card import Card
from vllm_gaudi.device.cpu import Cpu
from vllm_gaudi.features.sleep.parking import Parked, sharers_of
from vllm_gaudi.features.sleep.weights import LiveWeights
from vllm_gaudi.ops.cpu import forget_halves
from vllm_gaudi.plugin.platform.connectors import NIXL, connector_of
from vllm_gaudi.plugin.platform.start_failure import refusal_in
from vllm_gaudi.plugin.worker import assemble, memory
from vllm_gaudi.plugin.worker.weights import Weights

_SPARE = 1.25  # times the weights: what loading or keeping them is taken to need


class Sleeper:
    def __init__(self, models: assemble.Models, config: VllmConfig, device: Device, settings: Settings) -> None:
        """It must be made before the features are."""
        self._models = models
        self._config = config
        self._device = device
        self._settings = settings
        self._weights = LiveWeights(models, device.type)
        self._parked_cache: list[Parked] = []
        self._asleep: set[str] = set()
        self._folder: str | None = config.model_config.model  # of the weights that are served, if they came from one
        self._staged: tuple[assemble.Models, str | None] | None = None

    def why_not_sleep(self, level: int) -> str | None:
        if not self._config.model_config.enable_sleep_mode:
            return "Start the server with --enable-sleep-mode."
        if level > 1:
            return self.why_not_reload()
        needed = self._weights.held_bytes * _SPARE
        free = memory.free_host_share(Cpu(), self._config)
        if isinstance(self._device, Card) and needed > free:
            sizes = f"{needed / memory.GIB:.2f} GiB for each card, and has {free / memory.GIB:.2f}"
            return f"To keep the weights, the host needs {sizes}. Sleep at level 2, which drops them."
        return None

    def why_not_reload(self) -> str | None:
        if connector_of(self._config) == NIXL:
            return f"A server with the {NIXL} keeps its weights, since its peers could not tell that they differ."
        is_pooling = self._config.model_config.runner_type == "pooling"
        return "The weights of a pooling model cannot be loaded again." if is_pooling else None

    def sleep(self, level: int) -> None:
        """On the CPU, level 1 has nowhere else to keep the weights."""
        self._park_cache()
        if level > 1 or isinstance(self._device, Card):
            self._park_weights(keep=level == 1)
        self._asleep = {"weights", "kv_cache"}

    def wake_up(self, tags: Collection[str] | None) -> None:
        """Weights that were dropped, and not loaded since, come from their folder, so that no answer is garbage."""
        still_asleep = self._asleep - set(tags or self._asleep)
        if "weights" not in still_asleep:
            self._weights.restore()
        if not still_asleep and self._weights.are_lost:
            self._load_former()
        if "kv_cache" not in still_asleep:
            self._restore_cache()
        self._asleep = still_asleep

    def stage(self, weights: Weights | None, folder: str | None) -> str | None:
        """Loads other weights beside those that are served, and says what is wrong with them. `finish` must follow."""
        folder = None if weights is not None else folder or self._folder
        if weights is None and folder is None:
            return "The last weights came from no folder, so name one."
        try:
            self._park_cache()
            self._weights.restore()
            if self._device.memory()[0] < self._weights.held_bytes * _SPARE and self._folder:
                self._park_weights(keep=False)
            self._staged = (self._load(weights, folder), folder)
        except Exception as error:
            return refusal_in(error) or f"{type(error).__name__}: {error}"
        return None

    def finish(self, is_taken: bool) -> None:
        """Every rank takes its staged weights, or none does."""
        staged = self._staged
        self._staged = None
        if is_taken and staged:
            self._take(staged[0])
            self._folder = staged[1]
        del staged
        gc.collect()
        if not self._asleep and self._weights.are_lost:
            self._load_former()
        if "kv_cache" not in self._asleep:
            self._restore_cache()

    def _load_former(self) -> None:
        if self._folder is None:
            raise RuntimeError("The weights were dropped, and came from no folder. Call reload_weights first.")
        self._take(self._load(None, self._folder))
        gc.collect()

    def _load(self, weights: Weights | None, folder: str | None) -> assemble.Models:
        fresh = assemble.build_models(_config_for(self._config, folder), self._device, self._settings, weights)
        self._weights.require_alike(fresh)
        return fresh

    def _take(self, fresh: assemble.Models) -> None:
        forget_halves()
        self._weights.take(fresh)
        assemble.halve_on_cpu(self._models, self._config, self._device)
        self._device.synchronize()

    def _park_weights(self, keep: bool) -> None:
        if not keep:
            forget_halves()
        self._weights.park(keep)

    def _park_cache(self) -> None:
        if self._parked_cache:
            return
        self._device.synchronize()
        models = nn.ModuleList(filter(None, self._models))
        tensors = [tensor for layer in attention_layers(models) for tensor in layer.tensors()]
        tensors += [
            tensor for layer in state_layers(models) for tensor in layer.states + layer.pending + layer.snapshots
        ]
        self._parked_cache = [Parked(sharers, keep=False) for sharers in sharers_of(tensors).values()]

    def _restore_cache(self) -> None:
        while self._parked_cache:
            self._parked_cache[-1].restore()
            self._parked_cache.pop()
        self._device.synchronize()


def _config_for(config: VllmConfig, folder: str | None) -> VllmConfig:
    """Gives a config under which the model can be built once more. A head in the same checkpoint moves with it."""
    own = copy.copy(config)
    own.compilation_config = copy.copy(config.compilation_config)
    own.compilation_config.static_forward_context = {}
    own.compilation_config.static_all_moe_layers = []
    own.load_config = copy.copy(config.load_config)
    if own.load_config.load_format == "dummy":  # as a trainer starts a server, before it has weights to give
        own.load_config.load_format = "auto"
    if folder is None:
        return own
    own.model_config = copy.copy(config.model_config)
    own.model_config.model = folder
    if folder != config.model_config.model:
        own.model_config.model_weights = ""
        own.model_config.revision = None
    asked = config.speculative_config
    if asked and asked.method == "mtp" and asked.draft_model_config.model == config.model_config.model:
        own.speculative_config = copy.copy(asked)
        own.speculative_config.draft_model_config = copy.copy(asked.draft_model_config)
        own.speculative_config.draft_model_config.model = folder
    return own
