"""Implements data parallel for MoE models: each replica attends for its own requests, and all share the experts.

Before each step the replicas agree on the most tokens that any has, in one collective on the host. Each MoE layer then
gathers so many tokens from every replica, in pieces, runs this rank's share of the experts on them, and hands each
replica its sum. That is behind the opaque op, so all else has the replica's own shapes. An idle replica runs only the
experts.
"""
