"""Changes to vLLM itself. A module's docstring says what vLLM does without it, and which versions need it."""

MODULES = ("backports", "models", "requests", "engine", "lifecycle")
