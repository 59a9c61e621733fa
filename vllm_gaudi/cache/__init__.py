"""Defines the KV cache, and attention over it.

Layers with equal heads, window and scale are of one *attention type*, and share their graphs. Layers with one block
table are a *cache group*. The layers of one type in one cache group are an *attention group*, and share their block
lists. A layer with a window lists only the blocks within it, and that list's length follows from the row bucket.

vLLM frees a window's blocks only if its layers are cache groups of their own. All groups draw on one pool, so the nth
layers of all groups share their tensors. Each attention group then has its own slots and block lists in the step
buffer. A layer that reads another's cache is in that layer's group, and writes nothing.

An FP8 cache and a latent one add no kernel. FP8 scales are applied around attention: the keys' to the queries, and the
values' to the result. A latent is one shared head whose key is also its value; `ops.latent` has the two ways to
attend to it.
"""
