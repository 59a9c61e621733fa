"""Only the former home of the `vllm-gaudi` command; see `cli`."""
