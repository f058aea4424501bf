"""Divide each GPU, and the host's cores and memory, into slots for the workers that share it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from qcflow.cluster.gpus import Gpu
from qcflow.cluster.hardware import Hardware
from qcflow.cluster.worker_plan import USABLE_MEMORY_FRACTION, compute_weighted_median, plan_workers
from qcflow.engines.method import get_relative_basis_size
from qcflow.resources import Resources
from qcflow.workflow.cost import estimate_memory_mb

# One worker keeps an H100 busy for a quarter of the time or less, so more than this would only queue.
MAX_DEFAULT_WORKERS_PER_GPU = 16
# For xTB and the SCF's small matrices, which stay on the CPU.
_MIN_CORES_PER_GPU = 4
# Per process and outside its budget: the CUDA context, kernel stacks, and cuBLAS and cuSOLVER workspaces.
_DEVICE_OVERHEAD_MB = 1500
_HOST_OVERHEAD_MB = 1500
_MIN_BUDGET_MB = 500
# Batches on the grid, and the tensors that grow as N³: the density-fitting integrals, which GPU4PySCF keeps
# on the device if they fit in 57% of its free memory, and two copies of the gradient's (P|ij).
_DEVICE_BASE_MB = 1500
_DEVICE_MB_AT_70_ATOMS = 7000


@dataclass(frozen=True)
class GpuSharing:
    """How each GPU is divided into equal slots. A molecule occupies one or more of them."""

    workers_per_gpu: int = 1  # the number of slots
    is_user_specified: bool = False  # if so, a molecule starts in one slot whatever its estimated memory

    def count_required_slots(self, gpu: Gpu, slot_resources: Resources, atom_count: int, basis: str) -> int:
        """Return the number of slots whose device and host memory suffice for a molecule, at most all."""
        device_mb = _DEVICE_OVERHEAD_MB + _MIN_BUDGET_MB
        host_mb = 0
        if not self.is_user_specified:
            device_mb = estimate_device_memory_mb(atom_count, basis)
            host_mb = _estimate_host_memory_mb(atom_count, basis)
        slot_count = max(
            math.ceil(device_mb / max(1, gpu.shareable_memory_mb // self.workers_per_gpu)),
            math.ceil(host_mb / slot_resources.memory_mb),
        )
        # Slots that no molecule of this size could use would stay idle.
        return self.workers_per_gpu // max(1, self.workers_per_gpu // slot_count)

    def get_budget_mb(self, gpu: Gpu, slot_count: int) -> int | None:
        """Return the device memory budget of `slot_count` slots, or None if they are the whole GPU."""
        if slot_count == self.workers_per_gpu:
            return None
        return gpu.shareable_memory_mb // self.workers_per_gpu * slot_count - _DEVICE_OVERHEAD_MB


@dataclass(frozen=True)
class GpuPlan:
    worker_count: int  # on all GPUs
    resources: Resources  # of each slot
    gpus: Sequence[Gpu]
    sharing: GpuSharing

    def describe_sharing(self) -> str:
        budget_mb = self.sharing.get_budget_mb(min(self.gpus, key=lambda gpu: gpu.shareable_memory_mb), 1)
        if budget_mb is None:
            return "each worker has its own GPU"
        return (
            f"{self.sharing.workers_per_gpu} workers share each GPU, "
            f"with {budget_mb / 1000:.1f} GB of device memory each"
        )


def estimate_device_memory_mb(atom_count: int, basis: str) -> int:
    """Estimate a worker's device memory, overhead included, from the sizes of GPU4PySCF's tensors."""
    tensor_mb = _DEVICE_MB_AT_70_ATOMS * (atom_count / 70) ** 3 * get_relative_basis_size(basis) ** 2
    return int(_DEVICE_OVERHEAD_MB + _DEVICE_BASE_MB + tensor_mb)


def count_host_limited_workers(
    core_count: int, memory_mb: int, gpu_count: int, atom_counts: Sequence[int], basis: str
) -> int:
    """Return the default number of workers per GPU that the host allows and the molecules fill.

    `core_count` and `memory_mb` are the host's resources for one of the `gpu_count` GPUs.
    """
    worker_count = min(
        MAX_DEFAULT_WORKERS_PER_GPU,
        core_count,
        memory_mb // _estimate_host_memory_mb(compute_weighted_median(atom_counts), basis),
        math.ceil(len(atom_counts) / gpu_count),
    )
    return max(1, worker_count)


def plan_gpu_workers(
    hardware: Hardware,
    gpus: Sequence[Gpu],
    atom_counts: Sequence[int],
    basis: str,
    *,
    max_workers: int | None = None,
    thread_count: int | None = None,
    workers_per_gpu: int | None = None,
) -> GpuPlan:
    """Plan this machine's GPU workers. `max_workers` without `workers_per_gpu` gives each its own GPU."""
    max_worker_count = min(len(atom_counts), max_workers or len(atom_counts))
    gpus = gpus[:max_worker_count]
    device_mb = min(gpu.shareable_memory_mb for gpu in gpus)
    if workers_per_gpu or max_workers:
        slot_count = min(
            workers_per_gpu or 1,
            math.ceil(max_worker_count / len(gpus)),
            device_mb // (_DEVICE_OVERHEAD_MB + _MIN_BUDGET_MB),
        )
    else:
        core_count = hardware.core_count // (thread_count or 1) // len(gpus)
        memory_mb = int(hardware.memory_mb * USABLE_MEMORY_FRACTION) // len(gpus)
        slot_count = min(
            count_host_limited_workers(core_count, memory_mb, len(gpus), atom_counts, basis),
            device_mb // estimate_device_memory_mb(compute_weighted_median(atom_counts), basis),
        )
    sharing = GpuSharing(max(1, slot_count), is_user_specified=workers_per_gpu is not None)
    slot_plan = plan_workers(hardware, (), sharing.workers_per_gpu * len(gpus), thread_count)
    worker_count = min(slot_plan.worker_count, max_worker_count)
    return GpuPlan(worker_count, replace(slot_plan.resources, device="gpu"), gpus, sharing)


def split_hardware_for_gpus(
    hardware: Hardware, gpu_count: int, gpu_molecule_count: int, cpu_molecule_count: int
) -> tuple[Hardware, Hardware]:
    """Return the hardware for the GPU workers and the hardware for the CPU workers."""
    usable_core_count = max(
        _MIN_CORES_PER_GPU * gpu_count, min(MAX_DEFAULT_WORKERS_PER_GPU * gpu_count, gpu_molecule_count)
    )
    min_cpu_core_count = min(cpu_molecule_count, math.ceil(hardware.core_count / 2))
    gpu_core_count = max(1, min(usable_core_count, hardware.core_count - min_cpu_core_count))
    memory_mb = hardware.memory_mb // 2
    cpu_core_count = max(1, hardware.core_count - gpu_core_count)
    return Hardware(gpu_core_count, memory_mb), Hardware(cpu_core_count, memory_mb)


def _estimate_host_memory_mb(atom_count: int, basis: str) -> int:
    # The CPU engine's tensors are an upper bound on the arrays that a GPU worker keeps on the host.
    return _HOST_OVERHEAD_MB + estimate_memory_mb(atom_count, basis)
