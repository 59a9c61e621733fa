"""Stage 2: resolve the input ids on the device and run the model."""

import torch
from torch import Tensor

from vllm_gaudi.compile.compiler import Compiler
from vllm_gaudi.model.regions import Decoder
from vllm_gaudi.step.layout import read
from vllm_gaudi.step.types import Batch, Hidden


class Forward:
    """Writes the KV cache, and reads `feed`: each row's last sampled token, which the host never sees here."""

    def __init__(self, decoder: Decoder, compiler: Compiler, feed: Tensor, first_token_record: int) -> None:
        self.decoder, self.compiler, self.feed = decoder, compiler, feed
        self._start = first_token_record
        self._embed_ids = decoder.model.embed_input_ids
        self._embed = compiler.compile(self._read_and_embed)

    def __call__(self, batch: Batch) -> Hidden:
        step, shape, compiler = self.decoder.step, batch.shape, self.compiler
        step.shape, step.board = shape, batch.board
        step.tokens = compiler.ruler(shape.tokens, "tokens")
        inline = shape.blocks and compiler.device.compiles_per_shape
        step.blocks = compiler.ruler(shape.blocks, "blocks") if inline else None
        embeddings, zeros, positions, step.positions, step.slots, step.cursor = self._embed(batch.board, step.tokens)
        return Hidden(batch, self.decoder(embeddings, positions, zeros))

    def _read_and_embed(self, board: Tensor, tokens: Tensor) -> tuple[Tensor, ...]:
        ids, positions, slots = read(board, self._start, tokens)
        fed = self.feed.index_select(0, (-1 - ids).clamp(min=0))
        embeddings = self._embed_ids(torch.where(ids < 0, fed.long(), ids))
        cursor = tokens[-1:] + (self._start + 1)
        # The model gets positions of its own, because some change them in place.
        copies = (positions.clone(), positions.clone(), slots.clone())
        return embeddings, torch.zeros_like(embeddings), *copies, cursor
