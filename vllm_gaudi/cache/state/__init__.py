"""A state layer is a short convolution, and often a recurrence, whose state a request keeps in its row.

vLLM's planner never hears of that state. A token at position 0 starts from zeros, and a chunk that follows a hit in the
prefix cache starts from a *snapshot*: a copy of the state that an earlier chunk left at the end of a block. The
recurrence's state is float32 by default, since it would otherwise be rounded at each token.

A decode step advances the state inside the layer's graph. A mixed step does so behind the opaque op: one call for all
decodes, and calls of 64 or 512 tokens for each chunk. Within a call, 64 tokens at a time are worked on by matrix
products. Padding adds nothing and decays nothing, and padded rows go to the spare one. Those calls also load
and save the snapshots that the scheduler names, so a step needs no further graph for them.

Decodes gather their rows' states, unless those are large and most rows decode. Then all rows are advanced in place.
"""
