"""Implements sleep, and loading other weights into a model that is being served.

Graphs and replays hold the model's tensors themselves. So each stays the same object, of the same shape, and only the
memory behind it goes and comes back. Nothing is then compiled again.
"""
