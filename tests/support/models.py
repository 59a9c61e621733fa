"""Tiny random models, and transformers as the judge of what they should say."""

import copy
import functools
import json
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.families import FAMILIES, NEWER, PROJECTORS, RELATIVES, TOWERS

VOCABULARY, EOS = 288, 256
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BASE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.08,  # large enough that the output depends on the context
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": EOS,
    "tie_word_embeddings": False,
}
_DEEPSEEK = {
    "num_key_value_heads": 4,
    "moe_intermediate_size": 16,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "first_k_dense_replace": 1,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_SOFTMAX = {"scoring_func": "softmax", "topk_method": "greedy"}
_WINDOWS = {"head_dim": 32, "sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_TIED = {"tie_word_embeddings": True}
# name: (model type, config). An architecture is given where vLLM spells it differently.
DENSE = {
    "llama": ("llama", {}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "gemma2": ("gemma2", {**_WINDOWS, **_TIED, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 32}),
    "gemma3": ("gemma3_text", {**_WINDOWS, **_TIED}),
    "gpt2": ("gpt2", {**_TIED, "num_key_value_heads": 4}),
    "phi3": ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 24}),
}
MOE = {
    "mixtral": ("mixtral", {"num_local_experts": 8}),
    "qwen3_moe": ("qwen3_moe", {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 32}),
    "llama4": (
        "llama4_text",
        {
            "head_dim": 32,
            "num_local_experts": 4,
            "intermediate_size_mlp": 64,
            "attention_chunk_size": 24,
            "no_rope_layers": [1, 0],
            "floor_scale": 8,  # so that a short prompt's temperature is tuned
        },
    ),
    "phimoe": (
        "phimoe",
        {"num_local_experts": 16, "attention_bias": True, "lm_head_bias": True, "architectures": ["PhiMoEForCausalLM"]},
    ),
    "deepseek_v2": (
        "deepseek_v2",
        {**_DEEPSEEK, "n_routed_experts": 16, "q_lora_rank": None, **_ONE_GROUP, **_SOFTMAX},
    ),
    "deepseek_v3": ("deepseek_v3", {**_DEEPSEEK, "n_routed_experts": 256, "n_group": 8, "topk_group": 4}),
    "kimi_k2": ("deepseek_v3", {**_DEEPSEEK, "n_routed_experts": 384, **_ONE_GROUP}),
}

# Each query attends to 32 keys. Many heads, since a key whose every product is negative ties at zero.
_INDEXED = {**_DEEPSEEK, "n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 32, **_ONE_GROUP}
_INDEXED |= {"index_topk": 32, "index_n_heads": 16, "index_head_dim": 32}
SPARSE = {
    "deepseek_v32": ("deepseek_v32", _INDEXED),
    "glm5": ("glm_moe_dsa", {**_INDEXED, "num_hidden_layers": 3, "indexer_types": ["full", "shared", "full"]}),
}

# For --model-impl transformers.
IN_TRANSFORMERS_CODE = {
    "nanochat": ("nanochat", {"final_logit_softcapping": 2.0}),
    "phi": ("phi", {}),
    "youtu": ("youtu", {key: _DEEPSEEK[key] for key in _DEEPSEEK if key.endswith(("_rank", "_dim", "_heads"))}),
}
_WITHOUT_RESIDUAL = ("gpt2", "falcon_h1", "zamba2", "granite", "granite_swa", "granitemoe_swa", "gpt_bigcode")
_LATER_IN_TRANSFORMERS_CODE = ("llama", "phi3", "qwen2", "hunyuan")


def has_residual(name):
    """Whether its layers hand a residual on in this vLLM, so that the first needs the wrapper."""
    from vllm_gaudi.plugin.compat import ON_0_26

    in_transformers_code = not ON_0_26 and name in _LATER_IN_TRANSFORMERS_CODE
    return name not in _WITHOUT_RESIDUAL and not in_transformers_code


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory(prefix="tiny-models-")


@functools.cache
def tiny(name, **changes):
    """The folder of a saved model, and its Judge."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    kind, config = {**DENSE, **MOE, **SPARSE, **FAMILIES, **RELATIVES, **NEWER, **IN_TRANSFORMERS_CODE}[name]
    config = {**BASE, **config, **changes}
    if "layer_types" in changes:
        config["layer_types"] = list(changes["layer_types"])  # given as a tuple, for the same reason as below
    if "rope_parameters" in config:
        # It is given as pairs, and its lists as tuples, which can be a key of the cache.
        config["rope_parameters"] = json.loads(json.dumps(dict(config["rope_parameters"])))
    builder = AutoModelForCausalLM
    if name in TOWERS:
        builder = AutoModelForImageTextToText
        config = {"text_config": config, "vision_config": TOWERS[name], **PROJECTORS.get(name, {})}
    torch.manual_seed(0)
    model = builder.from_config(AutoConfig.for_model(kind, **copy.deepcopy(config)), attn_implementation="eager").eval()
    vary_weights(model)
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    model.save_pretrained(folder)
    name_as_published(folder / "model.safetensors")
    if "architectures" in config:
        saved = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps({**saved, "architectures": config["architectures"]}))
    byte_tokenizer().save_pretrained(folder)
    return str(folder), Judge(model)


def vary_weights(model):
    for key, value in model.state_dict().items():
        # Norms and biases start as ones or zeros, which would hide their misuse.
        if key.endswith("sinks"):
            value.normal_(mean=1, std=2)
        elif key.endswith("A_log"):  # so that some heads remember a whole prompt
            value.uniform_(-5, 1)
        elif key.endswith(("conv1d.weight", "conv.conv.weight")):
            value.normal_(std=0.5)
        elif key.endswith("gate_up_proj_bias"):  # large enough to be clamped
            value.normal_(std=4)
        elif value.dim() == 1 or key.endswith("_bias"):
            value += 0.1 * torch.randn_like(value)
        elif key.endswith(("gate.weight", "router.weight")):
            value.normal_(std=0.2)
        elif key.endswith("position_embedding_table"):
            value += 0.5 * torch.randn_like(value)


def name_as_published(file):
    """transformers saves Nemotron-H's embeddings and some towers under names that published checkpoints do not have."""
    tensors = load_file(file)
    renamed = {name.replace("backbone.embedding.", "backbone.embeddings."): each for name, each in tensors.items()}
    if any(name.startswith("vision_tower.embeddings.") for name in renamed):
        renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in renamed.items()}
    if renamed.keys() != tensors.keys():
        save_file({name: each.clone() for name, each in renamed.items()}, file)


def within_a_multimodal_model(text):
    from transformers import Gemma3Config, Gemma3ForConditionalGeneration

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = Gemma3ForConditionalGeneration(Gemma3Config(text_config=text.config.to_dict(), vision_config=vision))
    model.model.language_model.load_state_dict(text.model.state_dict())
    return model


def byte_tokenizer(named=None, others=()):
    """`named` and `others` are further special tokens."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: index for index, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
    special = {"eos_token": "<eos>", **({"extra_special_tokens": named} if named else {})}
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template, **special)
    wrapped.add_tokens(list(others), special_tokens=True)
    wrapped.add_tokens([f"<extra{number}>" for number in range(VOCABULARY - len(wrapped))], special_tokens=True)
    return wrapped


@functools.cache
def pretrained(name):
    from transformers import AutoModelForCausalLM

    return Judge(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval())


class Judge:
    def __init__(self, model):
        self.model = model

    def in_dtype(self, dtype):
        """Only the weights are rounded, as in loading: rotary frequencies stay in float32."""
        model = copy.deepcopy(self.model)
        multipliers = (buffer for name, buffer in model.named_buffers() if name.endswith("mup_vector"))
        for weight in (*model.parameters(), *multipliers):
            weight.data = weight.data.to(getattr(torch, dtype))
        return Judge(model)

    @torch.inference_mode()
    def logits(self, tokens):
        return self.model(torch.tensor([tokens]), use_cache=False).logits[0].float()

    def logprobs(self, prompt, output):
        """Of every token but the first."""
        tokens = [*prompt, *output]
        return self.logits(tokens[:-1]).log_softmax(-1).gather(1, torch.tensor(tokens[1:])[:, None])[:, 0].tolist()

    def assert_greedy(self, prompt, output, count=None, adjust=lambda scores, history: scores):
        """Scores the whole output in one pass, and accepts another token than the best only in a near tie."""
        assert len(output) == (count or len(output)) > 0
        for place, raw in enumerate(self.logits([*prompt, *output[:-1]])[len(prompt) - 1 :]):
            scores = adjust(raw, output[:place])
            gap = float(scores.max() - scores[output[place]])
            assert gap < 2e-3, f"token {place} after {len(prompt)} is {output[place]}, not {scores.argmax()} ({gap})"
