"""Defines a card's attention in a mixed step.

It is cut into calls of small graphs, whose sizes do not follow the step's.

Each attention type has an ordered list of kernels. Each takes its share of the step, and leaves the rest to the next.

Requests share calls and reuse blocks, and a mask is only a large number. So queries, keys and values are made finite
and clamped to 10^15, where no score can beat a mask, and float16 attention is computed in float32. One request's
overflow then changes no bit of another's result.
"""
