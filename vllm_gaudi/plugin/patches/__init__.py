"""This package holds the changes to vLLM itself.

A module's docstring says what vLLM does without it, and which versions need it.

Two changes are not here, since they replace no function for good. `adopt.latent.register_latent` swaps a class, and
`towers.whole` answers a tower's question about free memory while it runs.
"""

MODULES = ("backports", "models", "requests", "engine", "lifecycle")
