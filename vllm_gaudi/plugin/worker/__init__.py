"""Defines the worker that vLLM's executors drive, and how it builds its runner."""
