import os

import pytest
import torch

from vllm_gaudi.device import host

VERSION_1 = {"cpu/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("files", "workers", "chosen", "threads"),
    [
        ({"cpu.max": "3200000 100000\n"}, 1, "", 32),
        ({"cpu.max": "3200000 100000\n"}, 8, "", 4),
        ({"cpu.max": "50000 100000\n"}, 2, "", 1),
        ({"cpu.max": "max 100000\n"}, 1, "", 160),
        ({"cpu.max": "max 100000\n"}, 8, "", 20),
        ({**VERSION_1, "cpu/cpu.cfs_quota_us": "3200000\n"}, 1, "", 32),
        ({**VERSION_1, "cpu/cpu.cfs_quota_us": "-1\n"}, 1, "", 160),
        ({}, 1, "", 160),
        ({"cpu.max": "3200000 100000\n"}, 1, "160", 160),
    ],
)
def test_threads_stay_within_a_workers_share_of_the_quota(files, workers, chosen, threads, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    counts = [160]
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(160))
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    host.limit_threads(workers)
    assert counts[-1] == threads
