"""Patches to how vLLM reads a model's files, and to what it makes of the model's inputs and results."""

MODULES: tuple[str, ...] = ()
