"""Tiny EAGLE, EAGLE-3 and MTP checkpoints, each with a plain torch loop that says what it should draft."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.support.families import flags_of
from tests.support.models import BASE, VOCABULARY, scratch, tiny
from tests.support.quantized import FEW_EXPERTS, rewritten
from tests.support.speculation import DRAFTS

WIDTH = BASE["hidden_size"]


def text_model(judge):
    return getattr(judge.model.model, "language_model", judge.model.model)


class Head(nn.Module):
    """`forward` gives logits and the states to go on from, with no cache. The layers are transformers' own."""

    def __init__(self, folder, judge):
        super().__init__()
        self.folder = folder
        self.judge = judge
        self.config = judge.model.config
        self.flags = {}
        torch.manual_seed(1)

    def target_states(self, tokens):
        return self.judge.model.model(torch.tensor([tokens])).last_hidden_state

    def embed(self, ids):
        return text_model(self.judge).embed_tokens(torch.tensor([ids]))

    def places(self, x):
        length = x.shape[1]
        return {
            "position_embeddings": text_model(self.judge).rotary_emb(x, torch.arange(length)[None]),
            "attention_mask": torch.full((length, length), -torch.inf).triu(1)[None, None],
        }

    @torch.inference_mode()
    def assert_drafts(self, tokens, drafts):
        """Each is the best after those before it, or in a near tie with it."""
        assert len(drafts) == DRAFTS
        ids = list(tokens[1:])
        states = self.target_states(tokens[:-1])
        for draft in drafts:
            logits, carried = self(ids, states)
            assert logits[0, -1].max() - logits[0, -1, draft] < 2e-3, f"{drafts} after {len(tokens)} tokens"
            ids.append(draft)
            states = torch.cat((states, carried[:, -1:]), dim=1)

    def save(self, **config):
        for weight in self.parameters():
            weight.data = 1 + 0.1 * torch.randn_like(weight) if weight.dim() == 1 else 0.08 * torch.randn_like(weight)
        self.own_folder = tempfile.mkdtemp(dir=scratch().name)
        save_file(self.state_dict(), Path(self.own_folder, "model.safetensors"))
        config = {**self.config.to_dict(), "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 1, **config}
        Path(self.own_folder, "config.json").write_text(json.dumps(config))
        self.asked = {"method": self.method, "model": self.own_folder, "num_speculative_tokens": DRAFTS}


class Eagle(Head):
    method = "eagle"

    def __init__(self):
        super().__init__(*tiny("llama"))
        self.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.layers = nn.ModuleList([copy.deepcopy(self.judge.model.model.layers[0])])
        self.layers[0].input_layernorm = nn.Identity()
        self.save()

    def forward(self, ids, states):
        x = self.fc(torch.cat((self.embed(ids), states), dim=-1))
        x = self.layers[0](x, **self.places(x))
        return self.judge.model.lm_head(x), x


class Eagle3(Head):
    """It knows every other token."""

    method = "eagle3"
    READS = (0, 2, 3)  # the inputs of these layers

    def __init__(self):
        super().__init__(*tiny("llama", num_hidden_layers=4))
        self.fc = nn.Linear(3 * WIDTH, WIDTH, bias=False)
        self.midlayer = copy.deepcopy(self.judge.model.model.layers[0])
        self.midlayer.hidden_norm = copy.deepcopy(self.midlayer.input_layernorm)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.midlayer.self_attn, name).out_features
            setattr(self.midlayer.self_attn, name, nn.Linear(2 * WIDTH, outputs, bias=False))
        self.norm = copy.deepcopy(self.midlayer.input_layernorm)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY // 2, bias=False)
        self.register_buffer("d2t", torch.arange(VOCABULARY // 2) + 1)
        self.save(draft_vocab_size=VOCABULARY // 2, eagle_config={"eagle_aux_hidden_state_layer_ids": self.READS})

    def target_states(self, tokens):
        inputs = self.judge.model.model(torch.tensor([tokens]), output_hidden_states=True).hidden_states
        return self.fc(torch.cat([inputs[layer] for layer in self.READS], dim=-1))

    def forward(self, ids, states):
        layer = self.midlayer
        joined = torch.cat((layer.input_layernorm(self.embed(ids)), layer.hidden_norm(states)), dim=-1)
        x = states + layer.self_attn(joined, **self.places(states))[0]
        x = x + layer.mlp(layer.post_attention_layernorm(x))
        logits = torch.full((1, len(ids), VOCABULARY), -torch.inf)
        logits[..., 1::2] = self.lm_head(self.norm(x))
        return logits, x


class Mtp(Head):
    """As published, it is one more layer of its target's checkpoint. Here that is the third of a deeper model."""

    def __init__(self, name="deepseek_v3"):
        super().__init__(*tiny(name, **FEW_EXPERTS))
        deeper_folder, deeper = tiny(name, **FEW_EXPERTS, num_hidden_layers=3)
        self.enorm, self.hnorm, norm = (copy.deepcopy(layer.input_layernorm) for layer in deeper.model.model.layers)
        self.eh_proj = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.shared_head = nn.ModuleDict({"norm": norm, "head": self.judge.model.lm_head})
        self.embed_tokens = self.judge.model.model.embed_tokens
        own = {f"model.layers.2.{name}": each for name, each in self.state_dict().items()}
        saved = load_file(Path(deeper_folder, "model.safetensors"))
        own |= {name: each for name, each in saved.items() if name.startswith("model.layers.2.")}
        self.block = deeper.model.model.layers[2]
        self.folder = rewritten(self.folder, lambda tensors: tensors.update(own), num_nextn_predict_layers=1)
        self.asked = {"method": "mtp", "num_speculative_tokens": DRAFTS}

    def forward(self, ids, states):
        embeddings = self.embed(ids).index_fill(1, torch.tensor([0]), 0)  # as in vLLM
        x = self.eh_proj(torch.cat((self.enorm(embeddings), self.hnorm(states)), dim=-1))
        x = self.block(x, **self.places(x))
        x = self.shared_head.norm(x[0] if isinstance(x, tuple) else x)
        return self.shared_head.head(x), x


class QwenMtp(Head):
    """Its weights are in its target's checkpoint, under `mtp`. Its layer is the third of a deeper model."""

    def __init__(self, name):
        super().__init__(*tiny(name))
        kinds = ("linear_attention", "full_attention", "full_attention")
        deeper_folder, deeper = tiny(name, num_hidden_layers=3, layer_types=kinds)
        layers = text_model(deeper).layers
        norms = (copy.deepcopy(layer.input_layernorm) for layer in layers)
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = norms
        self.fc = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        own = {f"mtp.{key}": each for key, each in self.state_dict().items()}
        saved = load_file(Path(deeper_folder, "model.safetensors"))
        own |= {
            f"mtp.layers.0.{key.split('.layers.2.')[1]}": each for key, each in saved.items() if ".layers.2." in key
        }
        self.block = layers[2]
        counts = {"num_nextn_predict_layers": 1, "mtp_num_hidden_layers": 1}
        if text := json.loads(Path(self.folder, "config.json").read_text()).get("text_config"):
            counts = {"text_config": {**text, **counts}}
        self.folder = rewritten(self.folder, lambda tensors: tensors.update(own), **counts)
        self.asked = {"method": "mtp", "num_speculative_tokens": DRAFTS}
        self.flags = flags_of(name)

    def forward(self, ids, states):
        x = self.fc(torch.cat((self.pre_fc_norm_embedding(self.embed(ids)), self.pre_fc_norm_hidden(states)), dim=-1))
        x = self.norm(self.block(x, **self.places(x)))
        return self.judge.model.lm_head(x), x


HEADS = {"eagle": Eagle, "eagle3": Eagle3, "mtp": Mtp}
HYBRID_HEADS = {name: functools.partial(QwenMtp, name) for name in ("qwen3_5", "qwen3_5_moe", "qwen3_next")}


@functools.cache
def head(method):
    return {**HEADS, **HYBRID_HEADS, "sparse": functools.partial(Mtp, "deepseek_v32")}[method]()
