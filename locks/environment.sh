#!/usr/bin/env bash
# Makes an environment that holds pip and uv: locks/environment.sh VENV PYTHON VLLM_VERSION
# One that was left half made is finished, and one that holds another vLLM is made anew.
set -euo pipefail
venv=$1 python=$2 version=$3

for held in "$venv"/lib/*/site-packages/vllm-[0-9]*.dist-info; do
  [[ -d $held && $held != */vllm-$version[.+]* ]] || continue
  if [ "$("$python" -c 'import sys; print(sys.prefix)')" -ef "$venv" ]; then
    echo "$venv holds another vLLM and must be made anew, but $python is its own. Run deactivate first." >&2
    exit 2
  fi
  echo "$venv holds another vLLM than $version, so it is made anew."
  rm -r "$venv"
done
[ -x "$venv/bin/uv" ] && exit

if "$python" -c 'import ensurepip' 2>/dev/null; then
  "$python" -m venv "$venv"
else # as in Intel's image
  "$python" -m venv --without-pip "$venv"
  "$python" -m pip --python "$venv/bin/python" install --quiet pip
fi
"$venv/bin/python" -m pip install --quiet uv==0.13.15
