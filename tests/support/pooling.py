"""Tiny random pooling models, and transformers as the judge of their results."""

import functools
import tempfile
from pathlib import Path

import torch

from tests.support.models import BASE, byte_tokenizer, scratch
from tests.support.offline import open_llm
from tests.support.server import prompt

_ENCODER = {**BASE, "max_position_embeddings": 130, "pad_token_id": 287, "num_key_value_heads": 4}
_OFFSET = {**_ENCODER, "pad_token_id": 1, "type_vocab_size": 1}  # its positions start after the padding's id
_SCORES = "AutoModelForSequenceClassification"
_EMBEDDING_GEMMA2 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 8,
    "sliding_window_pattern": 2,
    "hidden_size_per_layer_input": 16,
    "embedding_dim": 48,
    "pad_token_id": 287,
}
# name: (model type, builder, config, pooling)
POOLING = {
    "bert": ("bert", "AutoModel", _ENCODER, "MEAN"),
    "bert_scores": ("bert", _SCORES, {**_ENCODER, "num_labels": 1}, "CLS"),
    "bert_tags": ("bert", "AutoModelForTokenClassification", {**_ENCODER, "num_labels": 3}, "CLS"),
    "roberta": ("roberta", "AutoModel", _OFFSET, "CLS"),
    "xlm_roberta_scores": ("xlm-roberta", _SCORES, {**_OFFSET, "num_labels": 3}, "CLS"),
    "modernbert": (
        "modernbert",
        "AutoModel",
        {**_ENCODER, "local_attention": 16, "cls_token_id": 1, "sep_token_id": 2},
        "MEAN",
    ),
    "embedding_gemma2": ("embedding_gemma2", "AutoModel", {"text_config": {**BASE, **_EMBEDDING_GEMMA2}}, "MEAN"),
    "llama": ("llama", "AutoModel", BASE, "LAST"),
    "qwen2": ("qwen2", "AutoModelForCausalLM", BASE, "LAST"),
    "qwen2_both_ways": ("qwen2", "AutoModel", {**BASE, "is_causal": False}, "MEAN"),
    "qwen3": ("qwen3", "AutoModelForCausalLM", {**BASE, "head_dim": 16}, "LAST"),
    "qwen3_scores": ("qwen3", _SCORES, {**BASE, "head_dim": 16, "num_labels": 3, "pad_token_id": 287}, "LAST"),
}
TEXTS = [prompt(length) for length in (1, 5, 16, 17, 33, 70, 128, 3, 100, 2)]
TEXTS[2][3] = TEXTS[2][9] = TEXTS[4][0] = TEXTS[5][-1] = _OFFSET["pad_token_id"]  # to which RoBERTa gives no position


@functools.cache
def tiny_pooler(name):
    """The folder of a saved model, and its judge."""
    import transformers

    kind, builder, config, pooling = POOLING[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config)
    model = getattr(transformers, builder).from_config(config, attn_implementation="eager").eval()
    for value in model.state_dict().values():
        if value.dim() == 1 and value.is_floating_point():
            value += 0.1 * torch.randn_like(value)
    folder = Path(tempfile.mkdtemp(dir=scratch().name))
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder), PoolingJudge(model, pooling)


def options_of(name):
    pooling = POOLING[name][3]
    whole = {} if pooling == "LAST" else {"max_num_batched_tokens": 192}
    text_alone = {"language_model_only": True} if "text_config" in POOLING[name][2] else {}
    return {"runner": "pooling", "pooler_config": {"seq_pooling_type": pooling}, **whole, **text_alone}


class PoolingJudge:
    def __init__(self, model, pooling):
        self.model = model
        self.pooling = pooling

    @torch.inference_mode()
    def __call__(self, task, tokens, second_text=None):
        ids = torch.tensor([tokens])
        types = (
            {} if second_text is None else {"token_type_ids": (torch.arange(len(tokens)) >= second_text)[None].long()}
        )
        if task.endswith("classify"):
            return self.model(ids, **types).logits[0].float()
        states = self.model.base_model(ids).last_hidden_state[0].float()
        if task == "embed":
            states = {"CLS": states[0], "LAST": states[-1], "MEAN": states.mean(0)}[self.pooling]
        return torch.nn.functional.normalize(states, dim=-1)


def open_pooler(folder, pooler_config, task=None, **options):
    from vllm.config import PoolerConfig

    return open_llm(folder, pooler_config=PoolerConfig(**pooler_config, task=task), **options)


def pool(llm, task, texts=TEXTS, second_texts=None):
    """Embeddings are normalized, and scores are raw."""
    from vllm import PoolingParams
    from vllm.entrypoints.pooling.scoring.utils import compress_token_type_ids

    def of_pair(text, second):
        types = [int(position >= second) for position in range(len(text))]
        return {"compressed_token_type_ids": compress_token_type_ids(types)}

    params = [
        PoolingParams(use_activation=task.endswith("embed"), extra_kwargs=second and of_pair(text, second))
        for text, second in zip(texts, second_texts or [None] * len(texts), strict=True)
    ]
    outputs = llm.encode([{"prompt_token_ids": text} for text in texts], params, pooling_task=task, use_tqdm=False)
    return [output.outputs.data.float().tolist() for output in outputs]


def pool_in_batches(folder, task, second_texts=None, **options):
    """The results of all TEXTS together, of each alone, and whether anything was compiled meanwhile."""
    llm = open_pooler(folder, task=task, **options)
    at_ready = llm.collective_rpc("compiled")
    together = pool(llm, task, TEXTS, second_texts)
    seconds = second_texts or [None] * len(TEXTS)
    alone = [pool(llm, task, [text], [second])[0] for text, second in zip(TEXTS, seconds, strict=True)]
    compiled = llm.collective_rpc("compiled") != at_ready
    llm.llm_engine.engine_core.shutdown()
    return together, alone, compiled
