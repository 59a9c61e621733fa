"""Defines all surgery on the layers of a loaded model.

An *adopter* changes vLLM's layers of some exact types into ours: norms, rotary, experts, attention, latent attention,
state layers and a tower's attention. An attention, MoE or state layer that none claims is refused by name. Any other
layer runs as vLLM's plain torch.

For experts, a pluggable `MoERunner` describes its routing, and `select_gating` picks the kernel by logical experts.
They run on `mixture_of_experts` on a card, and sorted by expert on the CPU. vLLM keeps the reduction across ranks.
"""
