"""Has a grammar's faults end only its own request, with a reason that the front end turns into a 400."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

# While a library works, the engine serves nobody. Its calls may take this much processor time each, and owe the second.
USUAL_SECONDS = 0.1
MAX_OWED_SECONDS = 2.0
Result = TypeVar("Result")
FAULT = "The grammar cannot go on: "
DEAD_END = "no token can follow"


@StructuredOutputGrammar.register
class GuardedGrammar:
    """After a fault it allows any token and then rejects it, which is how vLLM's scheduler ends a request."""

    def __init__(self, grammar: Any, vocabulary: int, report: Callable[[str], None]) -> None:
        self.grammar = grammar
        self.report = report
        self.fault: str | None = None
        self._vocabulary = vocabulary
        self._mask: torch.Tensor | None = None
        self._owed_seconds = 0.0
        self._end_token = 0
        self._other_end_tokens: frozenset[int] = frozenset()
        self._ahead: int | None = None  # while it looks ahead: how many drafts the library has taken
        self._takes_drafts = False  # until one is ruled out, since no later one can then be accepted
        self._fault_before_drafts: str | None = None
        self._fault_ahead: str | None = None

    def end_with_any_of(self, tokens: Collection[int], own_end_token: int | None) -> None:
        """A library knows only the tokenizer's end token. A model that ends with another would run on for ever."""
        if own_end_token is not None and own_end_token < self._vocabulary:
            self._end_token = own_end_token
            self._other_end_tokens = frozenset(token for token in tokens if 0 <= token < self._vocabulary)
            self._other_end_tokens -= {own_end_token}

    def __getattr__(self, name: str) -> object:
        return getattr(self.grammar, name)

    def is_terminated(self) -> bool:
        return self.fault is None and self.grammar.is_terminated()

    def validate_tokens(self, tokens: list[int]) -> list[int]:
        return self._attempt(lambda: self.grammar.validate_tokens(tokens)) or []

    @contextlib.contextmanager
    def looking_ahead(self) -> Iterator[None]:
        """It is in force while vLLM makes the masks after drafts.

        It takes none to fail, and a fault there may never be reached.
        """
        self._ahead = 0
        self._takes_drafts = True
        self._fault_ahead = None
        try:
            yield
        finally:
            self._ahead = None

    def rollback(self, count: int) -> None:
        taken = count if self._ahead is None else self._ahead
        if self._ahead is not None:
            self._fault_ahead = self.fault
            self.fault = self._fault_before_drafts
        if taken:
            self._attempt(lambda: self.grammar.rollback(taken))

    def fill_bitmask(self, bitmask: torch.Tensor, row: int) -> None:
        self._attempt(self._fill_own_mask)
        target = bitmask.numpy()[row]
        if self.fault:
            target[:] = -1
            return
        words = self._words()[: len(target)]
        target[: len(words)] = words
        target[len(words) :] = 0

    def accept_tokens(self, request_id: str, tokens: list[int]) -> bool:
        if self._ahead is not None:
            self._take_draft(request_id, tokens)
            return True
        if self._attempt(lambda: self._accept(request_id, tokens)):
            return True
        self.fault = self.fault or self._fault_ahead
        # A token that the mask had ruled out is the sampler's fault, and stays a server error.
        if self.fault is None and self._mask is not None and self.allowed()[tokens[0]]:
            self.fault = "it rejected a token that it had offered"
        if self.fault:
            self.report(FAULT + self.fault)
        return False

    def _take_draft(self, request_id: str, tokens: list[int]) -> None:
        """0.36.0 also gives drafts that the grammar rules out, which would leave some libraries in error for good."""
        assert self._ahead is not None
        if not self._takes_drafts:
            return
        if not self._ahead:  # one that comes before any draft is real
            self._fault_before_drafts = self.fault
        if self._mask is not None and not self.allowed()[tokens].all():
            self._takes_drafts = False
        elif self._attempt(lambda: self._accept(request_id, tokens)):
            self._ahead += len(tokens)
        else:
            self._takes_drafts = False
            self.fault = self.fault or "it rejected a token that it had offered"

    def _accept(self, request_id: str, tokens: list[int]) -> bool:
        """Another end token stands for the library's own, unless the grammar takes it as text."""
        if tokens and tokens[-1] in self._other_end_tokens and self.grammar.validate_tokens(tokens) != tokens:
            tokens = [*tokens[:-1], self._end_token]
        return self.grammar.accept_tokens(request_id, tokens)

    def allowed(self) -> np.ndarray:
        """Says for each token whether the last mask allowed it."""
        return np.unpackbits(self._words().view(np.uint8), count=self._vocabulary, bitorder="little")

    def _words(self) -> np.ndarray:
        assert self._mask is not None
        return self._mask.numpy()[0]

    def _fill_own_mask(self) -> None:
        """The libraries differ in how wide a mask they insist on, and in the bits they leave past the vocabulary."""
        if self._mask is None:
            sized = getattr(self.grammar, "ll_tokenizer", self.grammar)
            tokens = getattr(sized, "vocab_size", self._vocabulary)
            self._mask = torch.from_numpy(np.zeros((1, (tokens + 31) // 32), np.int32))
        self.grammar.fill_bitmask(self._mask, 0)
        self._allow_other_end_tokens()
        whole_words = self._words()[: self._vocabulary // 32]
        if not whole_words.any() and not self.allowed().any():
            self.fault = DEAD_END
        # llguidance answers its own errors with a mask of EOS alone, which would pass for a finished answer.
        matcher = getattr(self.grammar, "ll_matcher", None)
        if matcher is not None and matcher.is_error():
            self.fault = matcher.get_error().partition("\n")[0]

    def _allow_other_end_tokens(self) -> None:
        words = self._words().view(np.uint32)
        if self._other_end_tokens and words[self._end_token // 32] >> (self._end_token % 32) & 1:
            tokens = np.fromiter(self._other_end_tokens, np.uint32)
            np.bitwise_or.at(words, tokens // 32, np.uint32(1) << (tokens % 32))

    def _attempt(self, step: Callable[[], Result]) -> Result | None:
        if self.fault:
            return None
        start = time.thread_time()
        try:
            result = step()
        except Exception as error:
            self.fault = str(error) or type(error).__name__
            return None
        self._owed_seconds = max(0.0, self._owed_seconds + time.thread_time() - start - USUAL_SECONDS)
        if self._owed_seconds > MAX_OWED_SECONDS:
            self.fault = "matching it takes too long"
        return result
