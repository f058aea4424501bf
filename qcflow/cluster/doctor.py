"""Diagnostics for `qcflow doctor`: the resources and libraries that a run on this node would use."""

import importlib
import os
import shutil
import sys
from importlib.metadata import version
from pathlib import Path

from threadpoolctl import threadpool_info

from qcflow.cluster.gpu_plan import MAX_DEFAULT_WORKERS_PER_GPU, plan_gpu_workers
from qcflow.cluster.gpus import NoGpuError, find_usable_gpus
from qcflow.cluster.hardware import Hardware, detect_hardware
from qcflow.cluster.local import MIN_GPU_ATOMS
from qcflow.cluster.worker_plan import plan_workers
from qcflow.recipe import Method
from qcflow.utils.progress import describe_workers
from qcflow.utils.scratch import find_scratch_directory

_PACKAGES = ("qcflow", "pyscf", "tblite", "rdkit", "numba", "distributed")
_EXAMPLE_ATOM_COUNTS = (40, 70, 150)


def collect_diagnostics() -> dict[str, str]:
    hardware = detect_hardware()
    plan = plan_workers(hardware)
    job_id = os.environ.get("SLURM_JOB_ID")
    return {
        "python": sys.executable,
        "versions": ", ".join(f"{name} {version(name)}" for name in _PACKAGES),
        "cores": f"{hardware.core_count} of the machine's {os.cpu_count()}",
        "memory": f"{hardware.memory_mb / 1000:.1f} GB available",
        "workers": describe_workers(plan.worker_count, plan.resources),
        **_describe_native_libraries(),
        "scratch": _describe_scratch(),
        "slurm": f"inside job {job_id}" if job_id else shutil.which("sbatch") or "sbatch is not on the PATH",
        **_describe_gpus(hardware),
    }


def _describe_scratch() -> str:
    try:
        directory = find_scratch_directory()
    except OSError as error:
        return str(error.strerror)
    return f"{directory}, with {shutil.disk_usage(directory).free / 1e9:.0f} GB free"


def _describe_native_libraries() -> dict[str, str]:
    for module in ("scipy.linalg", "pyscf.dft"):
        importlib.import_module(module)
    libraries_by_api: dict[str, list[str]] = {"blas": [], "openmp": []}
    for library in threadpool_info():
        details = [library["internal_api"], library.get("version"), library.get("architecture")]
        libraries_by_api[library["user_api"]].append(
            f"{' '.join(filter(None, details))} ({Path(library['filepath']).parent.name})"
        )
    return {api: "; ".join(sorted(libraries)) or "none found" for api, libraries in libraries_by_api.items()}


def _describe_gpus(hardware: Hardware) -> dict[str, str]:
    """Describe the GPUs, and the default plan for a long list of molecules of each example size."""
    try:
        gpus = find_usable_gpus()
    except NoGpuError as error:
        return {"gpu": str(error)}
    gpu_list = ", ".join(f"{gpu.id} ({gpu.name})" for gpu in gpus)
    descriptions = {
        "gpu": f"{gpu_list}: agrees with the CPU on water; "
        f"by default for molecules of {MIN_GPU_ATOMS} atoms or more"
    }
    for atom_count in _EXAMPLE_ATOM_COUNTS:
        atom_counts = [atom_count] * MAX_DEFAULT_WORKERS_PER_GPU * len(gpus)
        plan = plan_gpu_workers(hardware, gpus, atom_counts, Method().basis)
        descriptions[f"gpu, {atom_count} atoms"] = (
            f"{describe_workers(plan.worker_count, plan.resources)}; {plan.describe_sharing()}"
        )
    return descriptions
