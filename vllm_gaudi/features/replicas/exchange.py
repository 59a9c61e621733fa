"""Passes tokens between the replicas, to their experts and back."""

from collections.abc import Sequence

import torch
import torch.distributed
from torch import Tensor
from torch.distributed import ProcessGroup

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.experts import LayerExperts
from vllm_gaudi.step.buckets import SMALLEST, Buckets, cdiv, make_ladder, round_up, up_to
from vllm_gaudi.step.context import current_step
from vllm_gaudi.step.opaque import Opaque, OpExtras, Stored
from vllm_gaudi.step.part import Part
from vllm_gaudi.step.types import Batch


class Agreement(Part):
    """Says how many tokens each replica hands over in the running step."""

    def __init__(self, on_host: ProcessGroup) -> None:
        self.tokens: int | None = None  # None in a step that stays on its rank
        self._on_host = on_host

    def before_model(self, batch: Batch) -> None:
        self.tokens = None if batch.stays_on_rank else self.reach(batch.num_tokens)

    def reach(self, own_tokens: int) -> int:
        """Every replica calls this once in each round. It gives 0 if all are idle."""
        most = torch.tensor([own_tokens], device="cpu")
        torch.distributed.all_reduce(most, torch.distributed.ReduceOp.MAX, group=self._on_host)
        return int(most)


class ExpertExchange(Opaque):
    """Serves all of a model's MoE layers. What they hand over passes through buffers of fixed size.

    Those may hold other steps' tokens after this one's. The experts work on them as on any padding.
    """

    def __init__(
        self,
        layers: Sequence[LayerExperts],
        like: tuple[int, int, torch.dtype],
        agreement: Agreement,
        on_device: ProcessGroup,
        buckets: Buckets,
        compiler: Compiler,
    ) -> None:
        """`like` has the size of the experts' input, the choices of each token, and the model's dtype."""
        super().__init__(None)
        size, top_k, dtype = like
        self._layers = {layer.tag.untyped_storage(): layer for layer in layers}
        self._agreement = agreement
        self._group = on_device
        self._replicas = on_device.size()
        # The experts take at once about as many tokens as one replica's step has, or they would need far more memory.
        ladder = (*make_ladder(SMALLEST, buckets.tokens[0])[:-1], *buckets.tokens)
        self._sizes = up_to(ladder, cdiv(buckets.most_tokens, self._replicas))
        room = cdiv(buckets.most_tokens, self._sizes[-1]) * self._sizes[-1]
        self._inputs = compiler.buffer((room, size), dtype)
        self._weights = compiler.buffer((room, top_k), torch.float32)
        self._ids = compiler.buffer((room, top_k), torch.int32)
        self._no_ids = torch.full_like(self._ids, layers[0].padding_id)
        self._results = torch.zeros_like(self._inputs)
        for layer in layers:
            layer.opaque = self

    def call(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        weights, ids = extras
        assert weights is not None and ids is not None
        tokens = current_step().token_range
        self._inputs.index_copy_(0, tokens, inputs)
        self._weights.index_copy_(0, tokens, weights.float())
        self._ids.copy_(self._no_ids.index_copy(0, tokens, ids.int()))
        return super().call(self._inputs, stored, (self._weights, self._ids))

    def run(self, inputs: Tensor, stored: Stored, extras: OpExtras) -> Tensor:
        layer = self._layers[stored[0].untyped_storage()]
        own_tokens = current_step().shape.tokens
        weights, ids = extras
        assert weights is not None and ids is not None
        if self._agreement.tokens is None:
            self._rehearse(layer, (inputs, weights, ids), own_tokens)
        else:
            self._exchange(layer, (inputs, weights, ids), self._agreement.tokens)
        return self._results[:own_tokens]

    def serve_others(self) -> None:
        """It is an idle replica's part in a round."""
        if tokens := self._agreement.reach(0):
            self._exchange_padding(tokens)

    def warm_up(self, every_size: bool) -> None:
        """All replicas must call this."""
        for tokens in self._sizes if every_size else self._sizes[:1]:
            self._exchange_padding(tokens)

    def _exchange_padding(self, tokens: int) -> None:
        for layer in self._layers.values():
            self._exchange(layer, (self._inputs, self._weights, self._no_ids), tokens)

    def _exchange(self, layer: LayerExperts, own: Sequence[Tensor], tokens: int) -> None:
        for start in range(0, tokens, self._sizes[-1]):
            count = round_up(self._sizes, min(tokens - start, self._sizes[-1]))
            share = slice(start, start + count)
            of_all = [each.new_empty(self._replicas * count, each.shape[1]) for each in own]
            for gathered, each in zip(of_all, own, strict=True):
                torch.distributed.all_gather_into_tensor(gathered, each[share], self._group)
            torch.distributed.reduce_scatter_tensor(self._results[share], layer.run_listed(*of_all), group=self._group)

    def _rehearse(self, layer: LayerExperts, own: Sequence[Tensor], own_tokens: int) -> None:
        """Runs the experts as if all replicas had this one's tokens."""
        tokens = round_up(self._sizes, min(own_tokens, self._sizes[-1]))
        output = layer.run_listed(*(each[:tokens].repeat(self._replicas, 1) for each in own))
        self._results[:tokens].copy_(output[:tokens])
