"""This package is the `vllm-gaudi` command."""
