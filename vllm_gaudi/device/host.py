"""Asks and tunes the host's processor, memory and C runtime."""

import ctypes
import functools
import os
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_CGROUP_FILES = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "rss"))
_QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))


def host_memory() -> tuple[int, int]:
    """Gives free and total bytes, within the container's limit if it has one."""
    memory = psutil.virtual_memory()
    for limit_file, stat_file, used_field in _CGROUP_FILES:
        try:
            limit = int((_CGROUP / limit_file).read_text())
            used = int(dict(line.split() for line in (_CGROUP / stat_file).read_text().splitlines())[used_field])
        except (OSError, ValueError, KeyError):  # no such controller, or the limit is "max"
            continue
        return min(memory.available, limit - used), min(memory.total, limit)
    return memory.available, memory.total


def host_processors() -> int:
    """Says how many this process may keep busy, within the container's quota if it has one."""
    allowed = len(os.sched_getaffinity(0))
    for files in _QUOTA_FILES:
        try:
            quota, period = (int(word) for file in files for word in (_CGROUP / file).read_text().split())
        except (OSError, ValueError):  # no such controller, or the quota is "max"
            continue
        if quota > 0:
            return max(1, min(allowed, quota // period))
    return allowed


def limit_threads(workers: int) -> None:
    """Keeps torch to one worker's share of the processors, unless OMP_NUM_THREADS says otherwise.

    torch starts a thread for each core of the machine. Under a quota they then spend it on waiting for each other.
    """
    share = max(1, host_processors() // workers)
    if not os.environ.get("OMP_NUM_THREADS") and torch.get_num_threads() > share:
        torch.set_num_threads(share)


@functools.cache
def has_bfloat16() -> bool:
    """Says whether the processor has bfloat16 instructions. Without them that dtype is several times slower."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def keep_freed_memory() -> None:
    """Has glibc reuse freed tensors' memory. By default it unmaps large ones, and each step faults them in anew."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(-3, 32 << 20)  # M_MMAP_THRESHOLD, at its maximum
        mallopt(-1, 512 << 20)  # M_TRIM_THRESHOLD


@functools.cache
def make_fork_safe() -> bool:
    """Has OpenMP stop its threads before each fork, or a child of a process that has run torch would hang.

    It gives False if this OpenMP cannot.
    """
    pause = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)
    if pause is not None:
        os.register_at_fork(before=lambda: pause(1))  # 1 is omp_pause_soft
    return pause is not None
