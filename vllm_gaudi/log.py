"""Defines the package's logger.

It sits under vLLM's, so that it shares vLLM's format and level without importing it.
"""

import logging

logger = logging.getLogger("vllm.gaudi")
