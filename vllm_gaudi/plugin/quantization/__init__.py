"""Has vLLM build its layers for quantized checkpoints with our methods in place of its own."""
