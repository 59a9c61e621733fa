"""Drafters for the toy. Each says how to build itself into a runner."""

import random
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import nn

from tests.support.toy import VOCABULARY, WIDTH, Layer
from vllm_gaudi.cache.layer import attention_layers
from vllm_gaudi.features.speculation.draft_head import DraftHead
from vllm_gaudi.features.speculation.draft_model import DraftModel
from vllm_gaudi.features.speculation.drafter import Drafter
from vllm_gaudi.features.speculation.ngram import NgramDrafter
from vllm_gaudi.model.regions import compile_regions


class Drafting:
    def __init__(self, drafts, model=None):
        self.drafts = drafts
        self.model = model

    def widen(self, limits):
        return replace(
            limits,
            max_tokens=limits.max_tokens + limits.max_rows * self.drafts,
            drafts=self.drafts,
            drafts_by_model=self.model is not None,
        )

    def attention_layers(self, device):
        return attention_layers(self.model.to(device.type)) if self.model else []


class ByNgrams(Drafting):
    def drafter(self, progress, max_length, compiler):
        return NgramDrafter(progress, max_length, 1, 3, compiler)


class ByModel(Drafting):
    def drafter(self, progress, max_length, compiler):
        compiled = compile_regions(self.model, compiler, attention_layers, progress.layout.buckets.most_tokens)
        return DraftModel(progress, max_length, compiled, nullcontext, compiler)


class ByHead(Drafting):
    def drafter(self, progress, max_length, compiler):
        return DraftHead(progress, max_length, self.model, (WIDTH, torch.float32), nullcontext, compiler)


class ByOracle(Drafting):
    """Knows each request's whole text, and gets each token of it right with the given chance."""

    def __init__(self, drafts, texts, chance):
        super().__init__(drafts)
        self.texts = texts
        self.chance = chance

    def drafter(self, progress, max_length, compiler):
        return Oracle(progress, max_length, self.texts, self.chance)


class Oracle(Drafter):
    def __init__(self, progress, max_length, texts, chance):
        super().__init__(progress, max_length)
        self.texts = texts
        self.chance = chance
        self.random = random.Random(0)

    def __call__(self, hidden, options):
        device = hidden.states.device
        for row, request in zip(hidden.batch.sampling_rows.tolist(), hidden.batch.sampling, strict=True):
            rows = torch.tensor([row]).to(device)
            own = self.progress.read(rows)
            right = self.texts[request.id][int(own.position.cpu()) + 1 :][: self.progress.decode_query_len - 1]
            drafts = [token if self.random.random() < self.chance else (token + 1) % VOCABULARY for token in right]
            inputs = own.inputs.cpu().clone()
            inputs[0, 1 : 1 + len(drafts)] = torch.tensor(drafts)
            self.progress.write(
                rows, own._replace(drafted=torch.tensor([[len(drafts)]]).to(device), inputs=inputs.to(device))
            )


class ToyHead(nn.Module):
    """In the form of EAGLE's."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.places = nn.Embedding(400, WIDTH)
        self.join = nn.Linear(2 * WIDTH, WIDTH)
        self.layer = Layer()
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.requires_grad_(False)

    def joined(self, ids, positions, hidden_states):
        return self.join(torch.cat((self.embed(ids), hidden_states), dim=-1)) + self.places(positions)

    def forward(self, input_ids, positions, hidden_states):
        hidden, residual = self.layer(positions, self.joined(input_ids, positions, hidden_states), None)
        return hidden + residual, hidden - residual

    def compute_logits(self, hidden):
        return self.head(hidden)

    def plain_drafts(self, target_states, tokens, count):
        """After `tokens`, with no cache. `target_states` are of all but the last."""
        ids = list(tokens[1:])
        for _ in range(count):
            x = self.joined(torch.tensor(ids), torch.arange(len(ids)), target_states)
            attended = self.layer.plain(x)
            ids.append(int(self.head(attended + x)[-1].argmax()))
            target_states = torch.cat((target_states, (attended - x)[-1:]))
        return ids[-count:]
