"""`vllm-gaudi check`: proof, on the device at hand, that the plugin computes the right thing."""
