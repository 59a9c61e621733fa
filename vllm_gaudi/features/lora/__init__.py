"""Implements LoRA, with many adapters in one batch.

A linear layer holds the A and B of all slots side by side. Each token goes through all of A, and a select keeps its own
slot's columns. That is part of the layer's graph, for any mix of adapters. A token's slot is in the step's one upload.
On a card with many slots, a step that uses few of them gathers those first, in a second graph.

Three kinds of layer cannot just add such a term, and have a module each: `experts`, `latent` and `tables`.

The front end has the workers read an adapter before any request uses it, and from then on names it by a fingerprint of
its weights. So no bad adapter reaches a step, and the scheduler and the prefix cache tell a name's versions apart.
"""
