"""The third stage of a pooling model. No vLLM is imported here."""
