"""The `vllm-gaudi` script of an editable install imports this name until the package is installed again."""

from vllm_gaudi.cli.main import main

__all__ = ["main"]
