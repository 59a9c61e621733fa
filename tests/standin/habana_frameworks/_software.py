"""The Gaudi software that the stand-in poses as: STANDIN_SOFTWARE, or else the release for the installed torch."""

import functools
import importlib.metadata
import os
import re

PACKAGE = "habana-torch-plugin"
# The oldest release known to have the newer passes. Anything older gets the rules of 1.19.
NEW_RULES_SINCE = (1, 24)
BY_TORCH = {"2.11": "1.24.1.482", "2.13": "1.24.2.481", "2.14": "1.24.3"}


@functools.cache
def _software_for_torch():
    release = ".".join(importlib.metadata.version("torch").split(".")[:2])
    return BY_TORCH[release]


def software():
    return os.environ.get("STANDIN_SOFTWARE") or _software_for_torch()


def is_at_least(*release):
    return tuple(int(part) for part in re.findall(r"\d+", software())) >= release


def has_new_rules():
    return is_at_least(*NEW_RULES_SINCE)


class PosedDistribution(importlib.metadata.Distribution):
    def read_text(self, filename):
        if filename != "METADATA":
            return None
        return f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {software()}\n"

    def locate_file(self, path):
        return path


class PosedFinder(importlib.metadata.DistributionFinder):
    """Answers importlib.metadata ahead of the dist-info on the path."""

    def find_spec(self, name, path=None, target=None):
        return None

    def find_distributions(self, context=None):
        asked = getattr(context, "name", None) or ""
        if asked.replace("_", "-") == PACKAGE:
            return [PosedDistribution()]
        return []
