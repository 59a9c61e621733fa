"""This is the bridge to vLLM, and the only package that imports it, apart from the command."""
