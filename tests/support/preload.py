"""Imported once by the fork server, so that each test's process starts with vLLM already loaded."""

import gc
import importlib
import os
import sys

from tests.support.devices import DEVICES, REAL_CARD, load_bridge

ARCHITECTURES = (
    *("Llama", "Qwen3", "Gemma2", "Gemma3", "Phi3", "Transformers"),
    *("Mixtral", "Qwen3Moe", "Llama4", "PhiMoE", "DeepseekV2", "DeepseekV3"),
    *("GptOss", "Gemma4", "Qwen3Next", "GraniteMoeHybrid", "NemotronH", "FalconH1", "Lfm2"),
)
WITH_TOWERS = ("Qwen2_5_VL", "Qwen3VL", "Qwen3_5", "Qwen3_5Moe", "Gemma3", "Gemma4", "Idefics3", "Llama4", "Whisper")
ENCODERS = (
    *("BertModel", "BertForSequenceClassification", "BertForTokenClassification"),
    *("RobertaModel", "XLMRobertaForSequenceClassification", "ModernBertModel"),
)
DRAFTERS = ("EagleLlamaForCausalLM", "Eagle3LlamaForCausalLM", "DeepSeekMTPModel")

if "hpu" in DEVICES and not REAL_CARD:
    load_bridge()
os.environ["VLLM_GAUDI_DEVICE"] = DEVICES[-1]

for module in ("vllm.entrypoints.cli.main", "vllm.entrypoints.cli.serve", "vllm.entrypoints.llm"):
    importlib.import_module(module)
if not REAL_CARD:
    importlib.import_module("vllm_gaudi.plugin.worker.worker")
    # vLLM would inspect each architecture in a fresh process of its own, which takes half a minute.
    importlib.import_module("vllm.model_executor.models.registry")._run_in_subprocess = lambda inspect: inspect()
    registry = importlib.import_module("vllm").ModelRegistry
    names = [f"{family}ForCausalLM" for family in ARCHITECTURES]
    names += [f"{family}ForConditionalGeneration" for family in WITH_TOWERS]
    for name in (*names, "GPT2LMHeadModel", *DRAFTERS, *ENCODERS):
        registry.register_model(name, registry.models[name].load_model_cls())

gc.freeze()  # or each child's collections would walk, and so copy, all of this


def _unfreeze_unless_for_vllm(unfreeze=gc.unfreeze):
    """An engine that shuts down would spend a second on the same walk."""
    if not sys._getframe(1).f_globals["__name__"].startswith("vllm."):
        unfreeze()


gc.unfreeze = _unfreeze_unless_for_vllm
