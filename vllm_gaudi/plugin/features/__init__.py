"""Defines one module for each feature, which builds its pieces from vLLM's config and hands them its requests."""
