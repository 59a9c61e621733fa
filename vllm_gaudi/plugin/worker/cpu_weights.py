"""Chooses the weights of which the CPU keeps a 16-bit copy; see `ops.cpu.halve`."""

from collections.abc import Iterator

from torch import Tensor, nn
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from vllm_gaudi.log import logger
from vllm_gaudi.ops import Experts
from vllm_gaudi.ops.cpu import halve
from vllm_gaudi.plugin.adopt.moe import GaudiMoERunner
from vllm_gaudi.plugin.compat.settled import of_type
from vllm_gaudi.plugin.worker.memory import GIB


def halve_weights(model: nn.Module, room: int) -> None:
    """The copies take at most `room` bytes."""
    used = 0
    for weight in _matrices(model):
        if used + weight.nbytes // 2 <= room and halve(weight):
            used += weight.nbytes // 2
    if used:
        logger.info("Exact 16-bit copies of float32 weights, for faster decoding, take %.2f GiB.", used / GIB)


def _matrices(model: nn.Module) -> Iterator[Tensor]:
    """Experts come last, since a step reads only some of them."""
    layers = list(model.modules())
    # A model without a head of its own scores with its embedding.
    head = ParallelLMHead if any(isinstance(layer, ParallelLMHead) for layer in layers) else VocabParallelEmbedding
    yield from (of_type(layer.weight, Tensor) for layer in layers if isinstance(layer, (LinearBase, head)))
    for layer in layers:
        if isinstance(layer, GaudiMoERunner):
            assert isinstance(layer.experts, Experts)  # the CPU keeps nothing packed
            yield from (*layer.experts.gate_up, *layer.experts.down)
