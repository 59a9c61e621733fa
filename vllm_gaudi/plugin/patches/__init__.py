"""This package holds the changes to vLLM itself.

A module's docstring says what vLLM does without it, and which versions need it.

Changes that belong to one adopter or rule are made there: `adopt.latent` swaps a class, `adopt.transformers_rotary` and
`adopt.transformers_backend` give transformers a rotation and an attention, `quantization.configs` lists our formats,
`scheduler.snapshots` takes over the search for hits, and `towers.whole` answers a tower's question about free memory.
"""

MODULES = ("backports", "models", "requests", "engine", "lifecycle")
