"""LoRA adapters that peft has made and saved, each with peft as its judge."""

import copy
import functools
import tempfile

import numpy as np
import torch

from tests.support.models import Judge, scratch

ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
LINEAR = (*ATTENTION, "gate_proj", "up_proj", "down_proj")


def make_adapter(judge, rank=4, targets=LINEAR, seed=0, untrained=None, with_base_tables=False, **config):
    """Its folder, and its judge. `judge` is the base model's. B is zero in the modules whose names hold `untrained`."""
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(seed)
    targets = targets if isinstance(targets, str) else list(targets)
    config = {"r": rank, "lora_alpha": 2 * rank, "target_modules": targets, "init_lora_weights": False, **config}
    model = get_peft_model(copy.deepcopy(judge.model), LoraConfig(**config)).eval()
    for name, weight in model.named_parameters():
        if untrained and untrained in name and "lora_B" in name:
            weight.data.zero_()
        elif "modules_to_save" in name:
            weight.data += 0.05 * torch.randn_like(weight)
        elif "lora_embedding" in name:
            weight.data.normal_(std=0.1)
    folder = tempfile.mkdtemp(dir=scratch().name)
    model.save_pretrained(folder, save_embedding_layers=with_base_tables)
    return folder, Judge(model)


@functools.cache
def mixed_adapters(judge):
    """Of different ranks, scales and layers."""
    return [
        make_adapter(judge),
        make_adapter(judge, 8, ("q_proj", "v_proj"), seed=1, use_rslora=True, lora_alpha=6),
        make_adapter(judge, 1, ("up_proj", "o_proj"), seed=2, layers_to_transform=[1]),
        make_adapter(judge, 3, seed=3, rank_pattern={"k_proj": 7}, alpha_pattern={"layers.0.mlp.down_proj": 1}),
    ]


def assert_adapted(base, answers, adapted):
    """The answers' logprobs are much nearer to the adapted model's than to the base model's."""
    errors = [
        sum(
            np.abs(np.array(judge.logprobs(tokens, output)[len(tokens) - 1 :]) - logprobs).sum()
            for tokens, output, logprobs in answers
        )
        for judge in (base, adapted)
    ]
    assert errors[0] > 2 * errors[1] + 0.1
