"""A stand-in for the Gaudi PyTorch bridge, for tests and benchmarks. See docs/contributing.md."""
