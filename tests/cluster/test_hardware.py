import os
from types import SimpleNamespace

import psutil
import pytest

from qcflow.cluster.hardware import Hardware, detect_hardware

GB = 2**30


@pytest.fixture
def hardware_detector(tmp_path, monkeypatch):
    """A function that detects a fake machine (32 cores, 64 GB) under the given cgroup files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(32)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=64 * GB))
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)

    def detect_limited_hardware(membership="", files=None):
        cgroup_files = {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
        for name, text in ({"proc/self/cgroup": membership} | cgroup_files).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n" if text else "")
        return detect_hardware(tmp_path)

    return detect_limited_hardware


def test_unlimited_machine_is_fully_available(hardware_detector):
    assert hardware_detector() == Hardware(32, 65536)


def test_cgroup_v2_parent_limits_apply(hardware_detector):
    files = {
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/cpu.max": "400000 100000",
        "job/memory.max": 8 * GB,
        "job/memory.stat": f"anon {GB}\nfile {6 * GB}",
    }
    assert hardware_detector("0::/job/step", files) == Hardware(4, 7168)


def test_cgroup_v1_limits_apply_when_container_mounts_group_as_root(hardware_detector):
    files = {
        "cpu/cpu.cfs_quota_us": 30000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 2 * GB,
    }
    assert hardware_detector("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a", files) == Hardware(1, 2048)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"CPUS_PER_TASK": 4, "CPUS_ON_NODE": 8, "MEM_PER_CPU": 1000}, Hardware(4, 4000)),
        ({"CPUS_ON_NODE": 8, "MEM_PER_NODE": 3000}, Hardware(8, 3000)),
        ({"CPUS_ON_NODE": 64, "MEM_PER_NODE": 0}, Hardware(32, 65536)),
    ],
)
def test_slurm_allocation_limits_hardware(hardware_detector, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert hardware_detector() == expected
