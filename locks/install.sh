#!/usr/bin/env bash
# Builds an environment from a lock: locks/install.sh VENV VLLM_VERSION [PYTHON]
set -euo pipefail
cd "$(dirname "$0")/.."
venv=$1 version=$2 python=${3:-python3}
lock=locks/vllm-$version.txt
if [ ! -f "$lock" ]; then
  echo "There is no lock for vLLM $version. Choose one of: $(ls locks | sed -n 's/^vllm-\(.*\)\.txt$/\1/p' | xargs)" >&2
  exit 2
fi
if [ "$version" != 0.26.0 ] && ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
  echo "vLLM $version needs Python 3.11 or later. Name one with PYTHON=, or use an image that has one." >&2
  exit 2
fi

locks/environment.sh "$venv" "$python" "$version"
install() { "$venv/bin/uv" pip install --quiet --python "$venv/bin/python" --no-deps "$@"; }
site=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')

# On a Gaudi machine torch and the bridge stay where they are, and the environment only points at them.
gaudi=$(env -u PYTHONPATH "$python" - <<'PY'
from importlib import metadata

try:
    folders = {str(metadata.distribution(name).locate_file("")) for name in ("habana-torch-plugin", "torch")}
except metadata.PackageNotFoundError:
    folders = set()
for folder in sorted(folders):
    print(f"import site; site.addsitedir({folder!r})")
PY
)
if [ -n "$gaudi" ]; then
  echo "Using the torch and habana-torch-plugin of $python."
  echo "$gaudi" >"$site/gaudi.pth"
fi
if [ -f "$site/gaudi.pth" ]; then
  grep -vE '^(torch|torchvision|triton|nvidia-[a-z0-9-]+|cuda-[a-z]+)==' "$lock" | install -r -
else
  install -r "$lock"
fi

# No device code, and no Rust front end: Cargo is kept offline, and vLLM treats that part as optional.
echo "Building vLLM $version without CUDA; the first time takes about two minutes."
CARGO_NET_OFFLINE=true VLLM_TARGET_DEVICE=empty VLLM_VERSION_OVERRIDE=$version \
  install --no-build-isolation --no-binary vllm "vllm==$version"
install --no-build-isolation --editable .

# Without bytecode, the first start spends over a minute on imports.
"$venv/bin/python" -m compileall -qq -j 0 -x '/(tests?|nvidia)/' "$site" || true
