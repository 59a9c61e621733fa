"""Builds the device's C++ once for each torch version and source, and loads it."""

import hashlib
import os
import sys
import tempfile
from pathlib import Path

import torch
from filelock import FileLock

HERE = Path(__file__).parent


def load_device():
    sources = [HERE / "device.cpp", *sorted(HERE.glob("*.h"))]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    folder = Path(tempfile.gettempdir()) / f"hpu-standin-{os.getuid()}-{torch.__version__}-{digest[:12]}"
    folder.mkdir(mode=0o700, exist_ok=True)
    with FileLock(folder / "build.lock"):
        if (folder / "done").exists():
            torch.ops.load_library(folder / "standin.so")
            return
        from torch.utils.cpp_extension import load

        (folder / "lock").unlink(missing_ok=True)  # torch's own, left by a build that was killed
        os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)  # for ninja
        load("standin", [str(HERE / "device.cpp")], ["-O1"], build_directory=str(folder), is_python_module=False)
        (folder / "done").touch()
