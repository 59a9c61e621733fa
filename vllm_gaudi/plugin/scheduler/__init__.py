"""Defines vLLM's scheduler with our rules in front of it.

A rule that an engine does not need is left out of its class.
"""
