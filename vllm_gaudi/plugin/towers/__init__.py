"""Runs a vLLM model's image tower at as few sizes as its inputs allow."""
