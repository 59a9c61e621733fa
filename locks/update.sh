#!/usr/bin/env bash
# Rewrites the lock of one vLLM version: locks/update.sh 0.26.0 (needs uv, curl and tar).
# vLLM's wheel lists CUDA packages, so its needs are read from the source archive instead.
set -euo pipefail
cd "$(dirname "$0")"
version=$1
python=3.10
[ "$version" = 0.26.0 ] || python=3.11
archive=$(curl -fsS https://pypi.org/simple/vllm/ | grep -oE "https://[^\"]*vllm-$version\.tar\.gz" | head -1)
curl -fsS "$archive" | tar -xzO "vllm-$version/requirements/common.txt" |
  uv pip compile --quiet --universal --python-version "$python" --no-annotate --no-header \
    "vllm-$version.in" - >"vllm-$version.txt"
