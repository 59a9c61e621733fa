"""The adapters that a worker has read. A request names one by its fingerprint; see `frontend.adapters`."""

from collections.abc import Iterable
from pathlib import Path

from vllm.lora.utils import get_adapter_absolute_path

from vllm_gaudi.lora.adapter import Adapter, Fitter
from vllm_gaudi.lora.peft_files import AdapterError, read_saved


class AdapterLibrary:
    def __init__(self, fit: Fitter) -> None:
        self._fit = fit
        self.loaded: dict[int, Adapter] = {}
        self._held: dict[str, Adapter] = {}  # by unfinished request

    def load(self, path: str) -> int | str:
        """The fingerprint, or what is wrong. Raising would leave the other ranks' answers unread."""
        try:
            adapter = self._fit(read_saved(Path(get_adapter_absolute_path(path))))
        except AdapterError as error:
            return str(error)
        except Exception as error:
            return f"reading it raised {type(error).__name__}: {error}"
        self.loaded.setdefault(adapter.fingerprint, adapter)
        return adapter.fingerprint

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
