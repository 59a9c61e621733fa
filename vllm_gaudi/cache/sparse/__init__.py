"""Implements sparse attention: an *indexer* scores all of a query's keys, and it attends to the best few of them.

The indexer's keys are narrow, and are cached beside the latents, on the same block table. A layer without an indexer
takes the choice of the last layer that had one.

Every step runs it behind the opaque op, on the CPU too, as calls that each have the blocks of whole requests. Decodes
gather only the latents that were chosen. So does a prompt's *tile* of queries, once its context is long. Before that,
it is quicker to read all latents and mask them. The requests' block tables are an upload of their own, since many calls
read each.
"""
