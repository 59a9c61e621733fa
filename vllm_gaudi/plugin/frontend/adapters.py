"""Has the workers read an adapter before any request uses it, and then names it by a fingerprint of its weights.

So a bad adapter is refused before it reaches a step, and a name that is loaded again is another adapter to the
scheduler and the prefix cache. A request keeps the weights that it was admitted with.
"""

import asyncio
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from msgspec.structs import asdict
from vllm.config import LoRAConfig
from vllm.engine.protocol import EngineClient
from vllm.exceptions import VLLMValidationError
from vllm.lora.request import LoRARequest
from vllm.utils.cache import LRUCache
from vllm.v1.engine.llm_engine import LLMEngine

from vllm_gaudi.plugin.compat.settled import of_type, present
from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.limits import check_name

REFUSED = "The LoRA adapter"


class Loaded(LoRARequest, weakref=True):  # type: ignore[call-arg]
    """Its id is the fingerprint. vLLM holds it for as long as a request that uses it lives."""


class Bound(LoRARequest):
    """Holds what the server keeps for a name. Each step of a beam search thus finds the same weights."""

    loaded: Loaded | None = None


class Update(NamedTuple):
    """Holds the arguments of the worker's `update_adapters`."""

    path: str | None
    unused: list[int]


class Adapters:
    """These are one engine's adapters.

    An adapter stays while it is in use, bound, pinned, or among the `--max-cpu-loras` last used.
    """

    def __init__(self, lora_config: LoRAConfig | None) -> None:
        self.lock = asyncio.Lock()  # from making an update until its replies are noted
        self.by_id = weakref.WeakValueDictionary[int, Loaded]()  # the caller's
        self._config = lora_config
        self._recent = LRUCache[int, Loaded](present(lora_config.max_cpu_loras) if lora_config else 0)
        self._pinned: dict[int, Loaded] = {}
        self._given_out: list[tuple[int, Callable[[], Loaded | None]]] = []

    def find(self, asked: LoRARequest) -> Loaded | None:
        """Gives None if the adapter must be read."""
        if isinstance(asked, Loaded):
            return asked
        if isinstance(asked, Bound):
            return asked.loaded
        known = self.by_id.get(asked.lora_int_id)
        if known is None or asked.load_inplace:
            return None
        is_same = (known.lora_name, known.lora_path) == (asked.lora_name, asked.lora_path)
        return self._use(asked.lora_int_id, known) if is_same else None

    def bind(self, asked: LoRARequest) -> Bound:
        """Binds a name to the weights that have just been read for it."""
        return Bound(**asdict(asked), loaded=self.by_id[asked.lora_int_id])

    def pin(self, lora_id: int) -> bool:
        if lora_id in self.by_id:
            self._pinned[lora_id] = self.by_id[lora_id]
        return lora_id in self._pinned

    def remove(self, lora_id: int) -> bool:
        was_known = self.by_id.pop(lora_id, None) is not None
        self._recent.pop(lora_id, None)
        self._pinned.pop(lora_id, None)
        return was_known

    def update(self, asked: LoRARequest | None) -> Update:
        """Gives the update that reads an adapter, if any, and drops those that nothing refers to any more."""
        if asked and self._config is None:
            raise _refusal(asked, "the engine was started without --enable-lora")
        before = {fingerprint for fingerprint, _ in self._given_out}
        self._given_out = [(fingerprint, held) for fingerprint, held in self._given_out if held()]
        unused = before - {fingerprint for fingerprint, _ in self._given_out}
        return Update(asked.lora_path if asked else None, sorted(unused))

    def note(self, asked: LoRARequest, replies: Sequence[int | str | None]) -> Loaded:
        """`replies` say what the ranks have read since an update."""
        if len(set(replies)) > 1:  # so that the next update drops what only some ranks have taken
            self._given_out += [(reply, lambda: None) for reply in set(replies) if isinstance(reply, int)]
        for reply in replies:
            if isinstance(reply, str):
                raise _refusal(asked, reply)
        if len(set(replies)) > 1:
            raise _refusal(asked, "the ranks have read different weights from its path")
        fingerprint = of_type(replies[0], int)
        loaded = Loaded(asked.lora_name, fingerprint, asked.lora_path, asked.base_model_name)
        self.by_id[asked.lora_int_id] = loaded
        self._given_out.append((fingerprint, weakref.ref(loaded)))
        if asked.lora_int_id in self._pinned:
            self.pin(asked.lora_int_id)
        return self._use(asked.lora_int_id, loaded)

    def _use(self, lora_id: int, loaded: Loaded) -> Loaded:
        self._recent[lora_id] = loaded
        return loaded


def require_fit_name(name: str, base_names: Collection[str]) -> None:
    check_name("lora_name", name)
    if name in base_names:
        raise VLLMValidationError(f"{REFUSED} {name!r} has the base model's name, and would answer all its requests.")


def adapters_of(engine: LLMEngine | EngineClient) -> Adapters:
    return companion(engine, "adapters", lambda: Adapters(engine.vllm_config.lora_config))


def _refusal(asked: LoRARequest, reason: str) -> VLLMValidationError:
    return VLLMValidationError(f"{REFUSED} {asked.lora_name!r} cannot be used: {reason}.")
