"""Detect the cores and memory available to this process, which on a shared node are limited."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

_BYTES_PER_MB = 2**20


@dataclass(frozen=True)
class Hardware:
    core_count: int
    memory_mb: int


def detect_hardware(root: Path = Path("/")) -> Hardware:
    """Return the tightest limits of CPU affinity, free memory, cgroups and Slurm.

    `root` is the directory that contains proc/ and sys/.
    """
    affinity_core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    slurm_core_count = (
        _read_slurm_limit("CPUS_PER_TASK") or _read_slurm_limit("CPUS_ON_NODE") or affinity_core_count
    )
    core_count = max(1, min(affinity_core_count, slurm_core_count, *_iter_cgroup_core_limits(root)))
    free_mb = psutil.virtual_memory().available // _BYTES_PER_MB
    slurm_memory_mb = (
        _read_slurm_limit("MEM_PER_NODE") or _read_slurm_limit("MEM_PER_CPU") * slurm_core_count or free_mb
    )
    return Hardware(core_count, min(free_mb, slurm_memory_mb, *_iter_cgroup_free_memory_mb(root)))


def _read_slurm_limit(name: str) -> int:
    """Return the value of the variable SLURM_`name`, or 0 if Slurm sets no limit."""
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _iter_cgroup_core_limits(root: Path) -> Iterator[int]:
    for cgroup in _iter_cgroup_directories(root, "cpu"):
        quota_and_period = _read_tokens(cgroup / "cpu.max") or (
            _read_tokens(cgroup / "cpu.cfs_quota_us") + _read_tokens(cgroup / "cpu.cfs_period_us")
        )
        # An unlimited quota is "max" (cgroup v2) or "-1" (v1).
        if len(quota_and_period) == 2 and quota_and_period[0].isdecimal():
            yield round(int(quota_and_period[0]) / int(quota_and_period[1]))


def _iter_cgroup_free_memory_mb(root: Path) -> Iterator[int]:
    for cgroup in _iter_cgroup_directories(root, "memory"):
        tokens = _read_tokens(cgroup / "memory.stat")
        usage = dict(zip(tokens[::2], tokens[1::2], strict=False))
        # The page cache is excluded, since the kernel reclaims it on demand.
        used_bytes = int(usage.get("anon") or usage.get("total_rss") or 0)
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            if (limit := "".join(_read_tokens(cgroup / name))).isdecimal():
                yield max(0, int(limit) - used_bytes) // _BYTES_PER_MB


def _iter_cgroup_directories(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroups (v1 or v2) and their ancestors, whose limits also apply."""
    for line in _read_text_or_empty(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            cgroup = Path(name.lstrip("/"))
            yield from (mount / level for level in (cgroup, *cgroup.parents))


def _read_tokens(path: Path) -> list[str]:
    return _read_text_or_empty(path).split()


def _read_text_or_empty(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
