"""`vllm-gaudi plan` starts the real worker on tensors that have a shape and no contents.

It has no formulas of its own. It runs the worker and vLLM's cache planner as the first rank of each pipeline stage, and
a `Ledger` counts the storage that each op makes and frees. Nothing is compiled, so it also counts copies that a
compiler would spare. A fused kernel counts only its result, so a new one needs a line in `kernels.py`.
"""
