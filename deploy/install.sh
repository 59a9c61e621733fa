#!/usr/bin/env bash
# The Dockerfile's install steps. They use the image's torch and bridge, and fail if it has none.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}

if ! "$python" -m pip show --quiet habana-torch-plugin; then
  echo "$python has no habana-torch-plugin. Build on Intel's Gaudi image for PyTorch." >&2
  exit 1
fi
UV_NO_CACHE=1 make install PYTHON="$python" VENV=.venv
.venv/bin/vllm-gaudi --version
