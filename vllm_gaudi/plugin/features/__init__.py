"""Builds each feature's pieces from vLLM's config, and hands them its requests. `listed` names the features."""
