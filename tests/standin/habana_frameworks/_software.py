"""The version of the Gaudi software that the stand-in poses as: STANDIN_SOFTWARE, or else that of its dist-info."""

import importlib.metadata
import os
import re

PACKAGE = "habana-torch-plugin"
# The oldest release known to have the newer passes. Anything older gets the rules of 1.19.
NEW_RULES_SINCE = (1, 24)


def has_new_rules():
    version = os.environ.get("STANDIN_SOFTWARE")
    return not version or tuple(int(part) for part in re.findall(r"\d+", version)) >= NEW_RULES_SINCE


class PosedDistribution(importlib.metadata.Distribution):
    def read_text(self, filename):
        if filename != "METADATA":
            return None
        return f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {os.environ['STANDIN_SOFTWARE']}\n"

    def locate_file(self, path):
        return path


class PosedFinder(importlib.metadata.DistributionFinder):
    """Answers importlib.metadata ahead of the dist-info on the path."""

    def find_spec(self, name, path=None, target=None):
        return None

    def find_distributions(self, context=None):
        asked = getattr(context, "name", None) or ""
        if asked.replace("_", "-") == PACKAGE and os.environ.get("STANDIN_SOFTWARE"):
            return [PosedDistribution()]
        return []
