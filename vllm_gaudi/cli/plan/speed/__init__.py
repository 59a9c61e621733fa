"""Estimates a card's speed from the ops that the real runner launches. Nothing here was timed on a card.

The `recorder` follows a step on tensors without contents. The `roofline` joins its ops into kernels, and gives each
the longest of its times on the memory, the matrix engines and the vector engines, at the card's `rates`.
"""
