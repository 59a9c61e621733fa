"""`vllm-gaudi plan`: a start of the real worker, on tensors that have a shape and no contents."""
