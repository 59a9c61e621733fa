"""Implements embedding models and rerankers.

The head reduces each finished text to one vector on the device. The callback hands that to vLLM's own pooler, on the
host, as a text of one token.
"""
