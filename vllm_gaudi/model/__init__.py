"""Defines what turns a loaded torch model into one that the runner can drive. No vLLM is imported here."""
