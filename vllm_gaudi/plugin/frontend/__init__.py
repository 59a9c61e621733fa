"""Defines the checks on a request, and the metrics.

They run in vLLM's API server, but for the guard of grammars in the engine, and `to_options` and `to_stats` in a worker.
"""
