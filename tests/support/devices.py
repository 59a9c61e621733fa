"""Which devices the tests run on, and the environment that keeps them on loopback."""

import importlib
import os
import sys
from pathlib import Path

import pytest
import torch

from vllm_gaudi.plugin.compat import ON_0_26

ROOT = Path(__file__).parents[2]
STANDIN = ROOT / "tests" / "standin"
_CHOICE = os.environ.get("TEST_DEVICES", "")
_CHOICES = {"": ["cpu", "hpu"], "cpu": ["cpu"], "standin": ["hpu"], "hpu": ["hpu"]}
if _CHOICE not in _CHOICES:
    raise pytest.UsageError(f"DEVICE must be cpu, standin or hpu, not {_CHOICE!r}")
DEVICES = _CHOICES[_CHOICE]
REAL_CARD = _CHOICE == "hpu"
LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
}

needs_standin = pytest.mark.skipif(_CHOICE in ("cpu", "hpu"), reason="needs the stand-in")
needs_0_26 = pytest.mark.skipif(not ON_0_26, reason="vLLM 0.36.0 lacks this model")
needs_0_36 = pytest.mark.skipif(ON_0_26, reason="vLLM 0.26.0 lacks this model")


def isolate():
    os.environ.update(LOOPBACK)
    threads = os.environ.setdefault("OMP_NUM_THREADS", "1")  # two tests run at once, or a server and its judge
    torch.set_num_threads(int(threads))  # it is imported already
    # Without both, torch asks CUDA for its GPUs, after which vLLM spawns each worker that it could have forked.
    os.environ.update(PYTORCH_NVML_BASED_CUDA_CHECK="1", CUDA_VISIBLE_DEVICES="")


def load_bridge():
    if not REAL_CARD and str(STANDIN) not in sys.path:
        sys.path.insert(0, str(STANDIN))
    return importlib.import_module("habana_frameworks.torch")


def open_device(device_type):
    from vllm_gaudi.config.settings import Settings
    from vllm_gaudi.device.card import Card
    from vllm_gaudi.device.cpu import Cpu

    if device_type == "cpu":
        return Cpu()
    load_bridge()
    return Card(Settings())
