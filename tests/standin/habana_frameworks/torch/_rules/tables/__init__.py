"""Facts about the bridge. Each file names the revision and the files that it was read from."""

import json
from pathlib import Path


def _load(name):
    return json.loads(Path(__file__).with_name(f"{name}.json").read_text())


DTYPES = _load("dtypes")
HOST_SCALARS = _load("host_scalars")
OPTIONS = _load("options")
PLACEMENT = _load("placement")
