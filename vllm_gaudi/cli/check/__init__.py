"""`vllm-gaudi check` proves, on the device at hand, that the plugin computes the right thing.

Its reference is transformers' model, built from `OnDisk` tensors that note the ops of loading and repeat them at each
use.
"""
