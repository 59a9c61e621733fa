"""Has vLLM build its layers for quantized checkpoints with our methods in place of its own.

A quantized layer's parameters are empty *load targets*, named as the checkpoint's tensors are, so each model's own
loader finds them. A `Format` says how many rows and columns each tensor's entries cover, and a rank's share follows
from that. Every format decodes to one form on the host, from which `Packing` makes what the device keeps. A layer that
arrives in 16 bits stays so, whatever the config says.
"""
