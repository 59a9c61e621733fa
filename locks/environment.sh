#!/usr/bin/env bash
# Makes an environment that holds pip and uv, or finishes one that was left half made: locks/environment.sh VENV PYTHON
set -euo pipefail
venv=$1 python=$2
[ -x "$venv/bin/uv" ] && exit

if "$python" -c 'import ensurepip' 2>/dev/null; then
  "$python" -m venv "$venv"
else # as in Intel's image
  "$python" -m venv --without-pip "$venv"
  "$python" -m pip --python "$venv/bin/python" install --quiet pip
fi
"$venv/bin/python" -m pip install --quiet uv==0.13.15
