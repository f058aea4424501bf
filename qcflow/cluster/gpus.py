"""Detect the GPUs that qcflow can use on this node.

Detection runs in subprocesses, since importing GPU4PySCF patches PySCF and initialises every visible GPU.
"""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec

from qcflow.cluster.processes.group import ExitStatus, build_child_environment
from qcflow.errors import InputError

# Prints each GPU's shareable bytes and name. Attribute 20 is cudaDevAttrComputeMode, and only the default
# mode, 0, admits several processes.
_LIST_GPUS_SCRIPT = """
from cupy.cuda import runtime
for index in range(runtime.getDeviceCount()):
    try:
        runtime.setDevice(index)
        free_bytes = 0 if runtime.deviceGetAttribute(20, index) else runtime.memGetInfo()[0]
    except RuntimeError:
        free_bytes = 0
    print(free_bytes, runtime.getDeviceProperties(index)["name"].decode())
"""
# CuPy compiles its kernels on first use.
_PROBE_TIMEOUT_SECONDS = 600


class NoGpuError(InputError):
    def __str__(self) -> str:
        return f"no usable GPU: {self.args[0]}"


@dataclass(frozen=True)
class Gpu:
    id: str  # as in CUDA_VISIBLE_DEVICES
    name: str
    shareable_memory_mb: int  # free at detection; 0 if the GPU admits only one process


def is_gpu4pyscf_installed() -> bool:
    return find_spec("gpu4pyscf") is not None


@cache
def find_usable_gpus() -> list[Gpu]:
    """Return the visible GPUs.

    Raise NoGpuError if there is none, or if a test calculation on the first disagrees with the CPU's.
    """
    if not is_gpu4pyscf_installed():
        raise NoGpuError("GPU4PySCF is not installed; install qcflow with its extra cuda12 or cuda13")
    lines = _run_probe("CUDA", ["-c", _LIST_GPUS_SCRIPT], {}).splitlines()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A job that was allocated GPUs 2 and 3 must pass those ids to its workers, not 0 and 1.
    gpu_ids = visible_devices.split(",") if visible_devices else map(str, range(len(lines)))
    gpus = []
    for gpu_id, line in zip(gpu_ids, lines, strict=False):
        free_bytes, _, name = line.partition(" ")
        gpus.append(Gpu(gpu_id.strip(), name, int(free_bytes) // 2**20))
    if not gpus:
        raise NoGpuError("CUDA sees no device")
    _run_probe(
        "the test calculation", ["-m", "qcflow.engines.gpu_check"], {"CUDA_VISIBLE_DEVICES": gpus[0].id}
    )
    return gpus


def _run_probe(description: str, arguments: list[str], extra_environment: dict[str, str]) -> str:
    try:
        process = subprocess.run(
            [sys.executable, "-P", *arguments],
            env=build_child_environment(thread_count=1) | extra_environment,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_PROBE_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise NoGpuError(f"{description} timed out after {_PROBE_TIMEOUT_SECONDS} s") from None
    if process.returncode:
        last_line = process.stderr.strip().rpartition("\n")[2]
        raise NoGpuError(f"{description} {ExitStatus(process.returncode, last_line)}")
    return process.stdout
