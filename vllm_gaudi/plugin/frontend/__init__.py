"""Defines what runs in vLLM's API server: the checks on a request, and the metrics."""
