"""Tries each new grammar in a disposable process, before the server or the engine lets native code read it.

The trial does what they would: vLLM's validation, which picks a library and may rewrite the grammar; compiling; and a
few steps of matching. The validated parameters come back, so the server itself never parses a grammar.
"""

import asyncio
import contextlib
import functools
import importlib
import json
import pickle
import random
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import cachetools
import torch
from vllm.config import VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.tokenizers import TokenizerLike
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.structured_output.backend_types import StructuredOutputBackend, StructuredOutputGrammar
from vllm.v1.structured_output.request import get_structured_output_key

from vllm_gaudi.plugin.compat.settled import present
from vllm_gaudi.plugin.frontend import limits
from vllm_gaudi.plugin.frontend.companion import companion
from vllm_gaudi.plugin.frontend.disposable import TaskFailed, run_disposably
from vllm_gaudi.plugin.frontend.grammar_tokens import named_token_ids
from vllm_gaudi.plugin.frontend.guarded_grammar import DEAD_END, GuardedGrammar

SECONDS = 20.0
MEMORY = 2 * 2**30
AT_ONCE = 4
STEPS = 16
NAME = "The grammar (of structured_outputs, response_format or tools)"

_BACKENDS = {
    "xgrammar": ("backend_xgrammar", "XgrammarBackend"),
    "guidance": ("backend_guidance", "GuidanceBackend"),
    "outlines": ("backend_outlines", "OutlinesBackend"),
    "lm-format-enforcer": ("backend_lm_format_enforcer", "LMFormatEnforcerBackend"),
}
_PRELOADED = ("xgrammar", "llguidance.hf", "llguidance.torch", "outlines_core")


class GrammarTrials:
    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._vocabulary = config.model_config.get_vocab_size()
        self._backends: dict[str, StructuredOutputBackend] = {}
        self._threads = ThreadPoolExecutor(AT_ONCE, "grammar-trial")
        self._loading = threading.Lock()
        # Verdicts expire, because a busy machine can be the reason for a timeout.
        self._verdicts: cachetools.TTLCache[bytes, Future] = cachetools.TTLCache(maxsize=256, ttl=600)
        self._starting = threading.Lock()
        self._passed: weakref.WeakValueDictionary[int, StructuredOutputsParams] = weakref.WeakValueDictionary()

    def check(self, grammar: StructuredOutputsParams) -> StructuredOutputsParams:
        """Gives the parameters to hand to the engine. Raises the error for a 400."""
        if id(grammar) in self._passed:
            return grammar
        return _outcome(self._start(_pack(grammar)).result())

    async def check_async(self, grammar: StructuredOutputsParams) -> StructuredOutputsParams:
        trial = asyncio.wrap_future(self._start(_pack(grammar)))
        return _outcome(await asyncio.shield(trial))  # other requests may be waiting for the same trial

    def _start(self, packed: bytes) -> Future:
        """A trial that could not be run, as when a fork fails, says nothing of its grammar, and is run again."""
        with self._starting:
            trial = self._verdicts.get(packed)
            if trial is None or (trial.done() and trial.exception()):
                trial = self._verdicts[packed] = self._threads.submit(self._judge, packed)
            return trial

    def _judge(self, packed: bytes) -> StructuredOutputsParams | str:
        """Gives the validated parameters, or what is wrong with them."""
        with self._loading:
            _preload()
        attempt = functools.partial(self._try, packed)
        try:
            grammar, compiled = run_disposably(attempt, SECONDS, MEMORY)
            if not compiled:
                self._load_backend(present(grammar._backend))
                run_disposably(attempt, SECONDS, MEMORY)
        except TaskFailed as failure:
            return str(failure)
        self._passed[id(grammar)] = grammar
        return grammar

    def _load_backend(self, name: str) -> None:
        """Loads it in the parent, so that a library reads the vocabulary once and not in every trial."""
        module, class_name = _BACKENDS[name.partition(":")[0]]
        with self._loading:
            if name not in self._backends:
                backend = getattr(importlib.import_module(f"vllm.v1.structured_output.{module}"), class_name)
                self._backends[name] = backend(self._config, tokenizer=self._tokenizer, vocab_size=self._vocabulary)

    def _try(self, packed: bytes) -> tuple[StructuredOutputsParams, bool]:
        """Tries the grammar, in the child, and also says whether the chosen library was at hand to compile it."""
        params = SamplingParams(structured_outputs=pickle.loads(packed))
        config = self._config
        params._validate_structured_outputs(config.model_config, config.structured_outputs_config, self._tokenizer)
        grammar = present(params.structured_outputs)
        library = present(grammar._backend)
        backend = self._backends.get(library)
        if backend is not None:
            compiled = backend.compile_grammar(*get_structured_output_key(grammar))
            if library.startswith("xgrammar"):
                self._check_token_ids(str(vars(compiled)["ctx"].grammar))
            self._walk(compiled)
        return grammar, backend is not None

    def _check_token_ids(self, printed: str) -> None:
        for token in named_token_ids(printed):
            if not 0 <= token < self._vocabulary:
                raise ValueError(f"it names token {token}, which is outside the model's vocabulary")

    def _walk(self, compiled: StructuredOutputGrammar) -> None:
        grammar = GuardedGrammar(compiled, self._vocabulary, report=lambda reason: None)
        bitmask = torch.empty(1, (self._vocabulary + 31) // 32, dtype=torch.int32)
        chooser = random.Random(0)
        for step in range(STEPS):
            grammar.fill_bitmask(bitmask, 0)
            if grammar.fault == DEAD_END and step > 0:
                return  # the model may never come this way
            if grammar.fault:
                raise ValueError(grammar.fault)
            token = int(chooser.choice(grammar.allowed().nonzero()[0]))
            if not grammar.accept_tokens("trial", [token]) or grammar.is_terminated():
                return


def trials_of(processor: InputProcessor) -> GrammarTrials:
    """Gives the trials that belong to one of vLLM's InputProcessors."""
    return companion(processor, "trials", lambda: GrammarTrials(processor.vllm_config, processor.tokenizer))


@functools.cache
def _preload() -> None:
    """Imports the libraries, or each child would import them anew. Not every installation has all of them."""
    own = (f"vllm.v1.structured_output.{module}" for module, _ in _BACKENDS.values())
    for module in (*_PRELOADED, *own):
        with contextlib.suppress(ImportError):
            importlib.import_module(module)


def _pack(grammar: StructuredOutputsParams) -> bytes:
    fields = vars(grammar)
    for name, value in fields.items():
        limits.check_content(name, value)
    given: list[object] = [value for value in fields.values() if isinstance(value, str | list | dict)]
    texts = (value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in given)
    if sum(len(text.encode()) for text in texts) > limits.MAX_GRAMMAR_BYTES:
        raise _refuse(f"it may take at most {limits.MAX_GRAMMAR_BYTES} bytes")
    for name in ("json", "structural_tag"):
        if isinstance(fields[name], str):
            given.append(limits.check_json_text(name, fields[name]))
    # xgrammar does not reliably crash on a NUL, so passing a trial would prove nothing.
    if _holds_nul(given):
        raise _refuse("it holds a NUL character; write that as an escape of the grammar's own")
    return pickle.dumps(grammar)


def _holds_nul(value: object) -> bool:
    if isinstance(value, dict):
        return _holds_nul([*value, *value.values()])
    if isinstance(value, list):
        return any(map(_holds_nul, value))
    return isinstance(value, str) and "\0" in value


def _outcome(verdict: StructuredOutputsParams | str) -> StructuredOutputsParams:
    if isinstance(verdict, str):
        raise _refuse(verdict)
    return verdict


def _refuse(reason: str) -> VLLMValidationError:
    printable = reason[:1000].encode(errors="replace").decode()
    return VLLMValidationError(f"{NAME} cannot be used: {printable}")
