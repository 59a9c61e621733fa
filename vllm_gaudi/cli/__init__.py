"""The `vllm-gaudi` command."""
