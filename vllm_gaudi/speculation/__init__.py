"""Speculative decoding. Drafting, verifying and accepting all run on the device."""
