"""Has the stand-in pose from a process's start, since the bridge's version may be read before it is imported."""

import habana_frameworks  # noqa: F401
