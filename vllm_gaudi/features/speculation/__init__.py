"""Implements speculative decoding. Drafting, verifying and accepting all run on the device.

The host launches a step before it knows how many drafts the last one kept. So the device holds each row's `Progress`:
its position, last token and drafts. The host uploads only the row and the blocks that it may reach, and the embedding's
graph writes the real ids, positions and slots back into the step buffer.

A decoding request takes one token and its drafts, and lists its blocks once for all of them. The `Verifier` picks a
token after each draft, with the constraints as they would be there. Then the drafter writes the next drafts.

Rejected drafts leave entries in the cache, past the row's position, where the next step overwrites them. A drafter that
is a model has its layers in the target's cache, on the same block table, so prefix hits and preemption serve both.
"""
