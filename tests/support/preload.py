"""Imported once by the fork server, so that each test's process starts with vLLM already loaded."""

import importlib
import os

from tests.support.devices import DEVICES, REAL_CARD, load_bridge

ARCHITECTURES = (
    *("Llama", "Qwen3", "Gemma2", "Gemma3", "Phi3", "Transformers"),
    *("Mixtral", "Qwen3Moe", "Llama4", "PhiMoE", "DeepseekV2", "DeepseekV3"),
)

if "hpu" in DEVICES and not REAL_CARD:
    load_bridge()
os.environ["VLLM_GAUDI_DEVICE"] = DEVICES[-1]

for module in ("vllm.entrypoints.cli.main", "vllm.entrypoints.cli.serve", "vllm.entrypoints.llm"):
    importlib.import_module(module)
if not REAL_CARD:
    importlib.import_module("vllm_gaudi.plugin.worker.worker")
    # vLLM would inspect each architecture in a fresh process of its own, which takes half a minute.
    registry = importlib.import_module("vllm").ModelRegistry
    for name in (*(f"{family}ForCausalLM" for family in ARCHITECTURES), "GPT2LMHeadModel"):
        registry.register_model(name, registry.models[name].load_model_cls())
