"""Defines what an encoder needs beyond a decoder's regions."""

from collections.abc import Callable, Iterator

from torch import Tensor, nn
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from vllm_gaudi.cache.encoder.layer import encoder_layers
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.compiled import CompiledEncoder
from vllm_gaudi.model.regions import compile_beside_stack, compile_regions


def compile_encoder(model: nn.Module, compiler: Compiler, most_tokens: int) -> CompiledEncoder:
    compiled = compile_regions(model, compiler, encoder_layers, most_tokens)
    for block in _embedding_blocks(model):
        block.forward = _on_a_copy_of_the_ids(block.forward)
        compile_beside_stack(block, compiler)
    return CompiledEncoder(model, compiled.first_layers, compiled.final_states)


def _on_a_copy_of_the_ids(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A block may take the token types out of them in place, and the bridge would copy the change back."""

    def embed(input_ids: Tensor, *args: object, **kwargs: object) -> Tensor:
        return forward(input_ids.clone(), *args, **kwargs)

    return embed


def _embedding_blocks(owner: nn.Module) -> Iterator[nn.Module]:
    for child in owner.children():
        if encoder_layers(child):
            yield from _embedding_blocks(child)
        elif any(type(layer) is VocabParallelEmbedding for layer in child.modules()):
            yield child
