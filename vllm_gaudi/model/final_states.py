"""Puts a model's result at the top of a tensor of fixed size, so that the sampler's graphs ignore the token count."""

import torch
from torch import Tensor, nn

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.context import current_step


class FinalStates:
    """Keeps nothing between steps: each result gets a fresh tensor."""

    def __init__(self, most_tokens: int, compiler: Compiler) -> None:
        self._most_tokens = most_tokens
        self._compiler = compiler
        self._store = compiler.compile(_store)

    def __call__(self, hidden: Tensor) -> Tensor:
        """Gives the states as [most tokens, hidden].

        This launches nothing if `hidden` comes straight from a compiled norm.
        """
        width = hidden.shape[-1]
        has_room = hidden.untyped_storage().nbytes() == self._most_tokens * width * hidden.element_size()
        if has_room and hidden.is_contiguous() and hidden.storage_offset() == 0:
            return hidden.as_strided((self._most_tokens, width), (width, 1))
        states = self._allocate(hidden)
        self._store(states, current_step().token_range, hidden)
        return states

    def compile_norm(self, norm: nn.Module) -> None:
        """Has the norm's graph store its result in such a tensor, and the norm return that tensor's top."""
        plain = norm.forward

        def norm_into(states: Tensor, token_range: Tensor, *args: Tensor) -> tuple[Tensor, ...] | None:
            result = plain(*args)
            _store(states, token_range, result[0] if isinstance(result, tuple) else result)
            return result[1:] if isinstance(result, tuple) else None

        compiled = self._compiler.compile(norm_into)

        def forward(*args: Tensor, **kwargs: Tensor) -> object:
            if kwargs or torch.compiler.is_compiling():
                return plain(*args, **kwargs)
            hidden = args[0]
            token_range = current_step().token_range
            num_tokens = token_range.shape[0]
            if hidden.shape[:-1] not in ((num_tokens,), (1, num_tokens)):
                return plain(*args)
            states = self._allocate(hidden)
            rest = compiled(states, token_range, *args)
            normed = states[:num_tokens].view(hidden.shape)
            return normed if rest is None else (normed, *rest)

        norm.forward = forward

    def _allocate(self, hidden: Tensor) -> Tensor:
        return hidden.new_empty(self._most_tokens, hidden.shape[-1])


def _store(states: Tensor, token_range: Tensor, hidden: Tensor) -> None:
    states.index_copy_(0, token_range, hidden.flatten(0, -2).to(states.dtype))
