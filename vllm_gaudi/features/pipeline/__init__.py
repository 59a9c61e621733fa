"""Implements pipeline parallel.

Every rank runs the same plan. It receives the real tokens' states and sends its own on, so each rank pads and warms up
by itself. The last rank samples, and sends its table of last tokens to the first, which waits for it only before a step
that reads one of them.
"""
