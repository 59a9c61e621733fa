"""Tiny quantized checkpoints, each with its dequantized twin in transformers as the judge."""

import functools
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.overrides import TorchFunctionMode

from tests.support.models import VOCABULARY, Judge, scratch, tiny
from tests.support.offline import assert_answers, assert_rounds_like
from tests.support.schemes import BLOCK, SCHEMES

_PROJECTION = re.compile(
    r"layers\.\d+\..*((?<!weights)_proj|_proj_with_mqa|_proj_qkvz?|_proj_z|\.wk|\.wq_b|\.w[123])\.weight$"
)
FEW_EXPERTS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4}
_CHANGES = {"deepseek_v3": {**FEW_EXPERTS, "moe_intermediate_size": 32}}


def uneven(weight):
    """So that a scale of another matrix, row or block is clearly the wrong one."""
    rows, columns = weight.shape
    by_block = (
        torch.rand(-(-rows // BLOCK), -(-columns // BLOCK)).repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    )
    return weight * 2 ** (by_block[:rows, :columns] + torch.rand(rows, 1) + torch.rand(()) - 1.5)


def rewritten(source, change_tensors=None, **config):
    """A copy of a checkpoint. `change_tensors` changes their dict in place."""
    folder = Path(shutil.copytree(source, tempfile.mkdtemp(dir=scratch().name), dirs_exist_ok=True))
    if change_tensors:
        tensors = load_file(Path(source, "model.safetensors"))
        change_tensors(tensors)
        save_file({name: each.contiguous().clone() for name, each in tensors.items()}, folder / "model.safetensors")
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | config))
    return str(folder)


@functools.cache
def quantized(name, scheme):
    """The checkpoint's folder, and its twin."""
    from transformers import AutoModelForCausalLM

    source, _ = tiny(name, **_CHANGES.get(name, {}))
    config, write, _ = SCHEMES[scheme]
    twins = {}

    def quantize(tensors):
        torch.manual_seed(0)
        for key in sorted(filter(_PROJECTION.search, tensors)):
            written, twins[key] = write(uneven(tensors.pop(key)))
            tensors.update({key.removesuffix("weight") + own: tensor for own, tensor in written.items()})

    if config and "producer" in config:  # ModelOpt's is a file of its own
        folder = rewritten(source, quantize)
        Path(folder, "hf_quant_config.json").write_text(json.dumps(config))
    else:
        folder = rewritten(source, quantize, **({"quantization_config": config} if config else {}))
    twin = rewritten(source, lambda tensors: tensors.update(twins))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return folder, Judge(AutoModelForCausalLM.from_pretrained(twin, **options).eval())


@functools.cache
def mxfp4():
    """GPT-OSS with random codes for its experts, and its twin. transformers decodes them."""
    from transformers import AutoModelForCausalLM
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source, _ = tiny("gpt_oss")
    twins = {}

    def quantize(tensors):
        torch.manual_seed(0)
        for key in [key for key in sorted(tensors) if key.endswith(("gate_up_proj", "down_proj"))]:
            experts, inputs, outputs = tensors.pop(key).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            tensors.update({f"{key}_blocks": blocks, f"{key}_scales": scales})
            twins[key] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    folder = rewritten(source, quantize, quantization_config={"quant_method": "mxfp4"})
    twin = rewritten(source, lambda tensors: tensors.update(twins))
    options = {"dtype": torch.float32, "attn_implementation": "eager", "experts_implementation": "eager"}
    return folder, Judge(AutoModelForCausalLM.from_pretrained(twin, **options).eval())


def flags_for(scheme):
    return {"quantization": "fp8"} if scheme == "fp8-at-load" else {}


def to_fp8_and_back(x):
    """With a scale for each row."""
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-12) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


class _RoundedProducts(TorchFunctionMode):
    def __init__(self, weights_too):
        super().__init__()
        self.weights_too = weights_too

    def __torch_function__(self, function, types, args=(), kwargs=None):
        is_projection = function is F.linear and BLOCK < len(args[1]) != VOCABULARY  # not a router, nor the head
        if is_projection:
            args = (to_fp8_and_back(args[0]), to_fp8_and_back(args[1]) if self.weights_too else args[1], *args[2:])
        return function(*args, **(kwargs or {}))


class RoundingJudge(Judge):
    """The twin, with each projection's input rounded to FP8, and with `weights_too` its weights once more."""

    def __init__(self, judge, weights_too=False):
        super().__init__(judge.model)
        self.weights_too = weights_too

    def logits(self, tokens):
        with _RoundedProducts(self.weights_too):
            return super().logits(tokens)


def assert_like_twin(judge, answers, scheme, rounds_inputs):
    """In float32, within 0.001 of each logprob. FP8 kernels get twice the error that their rounding implies."""
    if rounds_inputs and SCHEMES[scheme].fp8_inputs:
        assert_rounds_like(judge, RoundingJudge(judge, weights_too="block" in scheme), answers)
    else:
        assert_answers(judge, answers)
