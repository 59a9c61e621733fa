"""Prints the vLLM version that suits this Python, and the Gaudi software that it has."""

import sys
from importlib import metadata


def choose() -> str:
    try:
        metadata.distribution("habana-torch-plugin")
        major, minor, *_ = metadata.version("torch").split(".")
    except metadata.PackageNotFoundError:
        return "0.36.0" if sys.version_info >= (3, 11) else "0.26.0"
    return "0.36.0" if (int(major), int(minor)) >= (2, 13) else "0.26.0"


if __name__ == "__main__":
    print(choose())
