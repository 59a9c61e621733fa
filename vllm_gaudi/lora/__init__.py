"""LoRA: many adapters in one batch. Nothing here imports vLLM."""
