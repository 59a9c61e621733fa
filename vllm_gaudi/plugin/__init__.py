"""The bridge to vLLM: the only package that imports it, apart from the `check` command."""
