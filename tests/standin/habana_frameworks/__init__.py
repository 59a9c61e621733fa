"""A stand-in for the Gaudi PyTorch bridge, for tests and benchmarks. See docs/contributing.md."""

import sys

from ._software import PosedFinder

sys.meta_path.insert(0, PosedFinder())
