"""Implements the model runner: prepare, forward, delayed sample, callback. No vLLM is imported here."""
