"""Finds the regions of an unmodified model and compiles them, by structure and never by name."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from vllm_gaudi.cache.exact import ExactAttention
from vllm_gaudi.cache.opaque import OpaqueAttention
from vllm_gaudi.cache.paged import LayerAttention
from vllm_gaudi.cache.tiles import TiledAttention
from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.step.buckets import Buckets
from vllm_gaudi.step.context import AttentionSpec, StepView


def attention_layers(module: nn.Module) -> list[LayerAttention]:
    return [paged for child in module.modules() if isinstance(paged := getattr(child, "paged", None), LayerAttention)]


class Decoder:
    """Drives a model that has vLLM's `embed_input_ids`, `forward` and `compute_logits`.

    The model's own `forward` stays eager and calls the compiled layers, so all like layers share one graph.
    """

    def __init__(
        self,
        model: Any,
        buckets: Buckets,
        compiler: Compiler,
        context: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.model, self.compiler, self.context = model, compiler, context
        self.step = StepView()
        self.attention = attention_layers(model)
        self.first_layers: list[nn.Module] = []
        self._block_size = buckets.limits.block_size
        self._capacity = max(buckets.tokens[-1], buckets.rows[-1])
        self._outputs: dict[int, Tensor] = {}
        self._zeros: Tensor | None = None
        self._normed = False  # whether this step's final norm has run
        self._keep = compiler.compile(_keep)

        opaque: dict[AttentionSpec, OpaqueAttention] = {}
        for layer in self.attention:
            if layer.spec not in opaque:
                opaque[layer.spec] = (
                    TiledAttention(layer.spec, self.step, buckets, compiler)
                    if compiler.device.compiles_per_shape
                    else ExactAttention(layer.spec, self.step, buckets)
                )
            layer.step, layer.opaque = self.step, opaque[layer.spec]
        self._compile_stacks(model)

    def allocate_cache(self, blocks: int) -> None:
        self.compiler.forget_launches()
        for layer in self.attention:
            layer.allocate(blocks, self._block_size, self.compiler.device.type)

    def __call__(self, embeddings: Tensor, positions: Tensor, zeros: Tensor) -> Tensor:
        """The final hidden states, in the top rows of a buffer of fixed size that the next call overwrites."""
        self._zeros, self._normed = zeros, False
        with self.context():
            hidden = self.model(
                input_ids=None, positions=positions, intermediate_tensors=None, inputs_embeds=embeddings
            )
        output = self._output_like(hidden)
        if not _is_top_of(output, hidden):
            self._keep(output, self.step.tokens, hidden.clone())  # it may be a view of the buffer
        return output

    def zeros_like(self, hidden: Tensor) -> Tensor:
        """Fresh zeros. The first call of a step gets those made beside the embeddings, which saves a launch."""
        zeros, self._zeros = self._zeros, None
        fits = zeros is not None and zeros.shape == hidden.shape and zeros.dtype == hidden.dtype
        return zeros if zeros is not None and fits else torch.zeros_like(hidden)

    def _compile_stacks(self, owner: nn.Module) -> None:
        """A stack is a list of modules that hold attention. A norm may follow it, and tables may stand beside it."""
        children = list(owner.children())
        for index, child in enumerate(children):
            if not (isinstance(child, nn.ModuleList) and attention_layers(child)):
                self._compile_stacks(child)
                continue
            for layer in child:
                layer.forward = self.compiler.compile(layer.forward, self.step.traced)
            self.first_layers.append(child[0])
            for table in filter(_is_table, children):
                self._compile_table(table)
            norms = [module for module in children[index + 1 :] if _is_norm(module)]
            if norms:
                self._compile_final_norm(norms[-1])

    def _compile_table(self, table: nn.Module) -> None:
        plain, compiled = table.forward, self.compiler.compile(table.forward)

        def forward(*args: Any, **kwargs: Any) -> Any:  # a layer may call it too, from within its own graph
            return (plain if torch.compiler.is_compiling() else compiled)(*args, **kwargs)

        table.forward = forward

    def _compile_final_norm(self, norm: nn.Module) -> None:
        """Have the norm's graph store its result straight in the output buffer."""
        plain = norm.forward

        def norm_into(output: Tensor, tokens: Tensor, *args: Any) -> tuple[Tensor, ...] | None:
            result = plain(*args)
            _keep(output, tokens, result[0] if isinstance(result, tuple) else result)
            return result[1:] if isinstance(result, tuple) else None

        compiled = self.compiler.compile(norm_into)

        def forward(*args: Any, **kwargs: Any) -> Any:
            if kwargs or self._normed or args[0].shape[:-2] not in ((), (1,)):
                return plain(*args, **kwargs)
            output = self._output_like(args[0])
            rest = compiled(output, self.step.tokens, *args)
            self._normed, normed = True, output[: args[0].shape[-2]].view(args[0].shape)
            return normed if rest is None else (normed, *rest)

        norm.forward = forward

    def _output_like(self, hidden: Tensor) -> Tensor:
        width = hidden.shape[-1]
        if width not in self._outputs:
            self._outputs[width] = hidden.new_zeros(self._capacity, width)
        return self._outputs[width]


def _is_norm(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    return isinstance(weight, Tensor) and weight.dim() == 1


def _is_top_of(buffer: Tensor, rows: Tensor) -> bool:
    return rows.untyped_storage() is buffer.untyped_storage() and rows.is_contiguous() and not rows.storage_offset()


def _is_table(module: nn.Module) -> bool:
    """It computes from buffers alone, as a rotary layer does that serves the whole stack."""
    return any(True for _ in module.buffers()) and not any(True for _ in module.parameters())


def _keep(output: Tensor, tokens: Tensor, hidden: Tensor) -> None:
    output.index_copy_(0, tokens, hidden.flatten(0, -2).to(output.dtype))
