"""Divide a machine's cores and memory into workers, according to the workload."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from qcflow.cluster.hardware import Hardware
from qcflow.errors import InputError
from qcflow.recipe import Method
from qcflow.resources import Resources
from qcflow.workflow.cost import estimate_memory_mb

_MIN_TARGET_MEMORY_MB = 2000
_MIN_WORKER_MEMORY_MB = 500
# The remainder is for the controller, and for library allocations outside the engine's budget.
USABLE_MEMORY_FRACTION = 0.85


@dataclass(frozen=True)
class WorkerPlan:
    worker_count: int
    resources: Resources  # of each worker


def validate_counts(
    worker_count: int | None, thread_count: int | None, workers_per_gpu: int | None = None
) -> None:
    counts = {"workers": worker_count, "threads": thread_count, "workers_per_gpu": workers_per_gpu}
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"{name} must be an integer of at least 1, not {count!r}")


def plan_workers(
    hardware: Hardware,
    atom_counts: Sequence[int] = (),
    worker_count: int | None = None,
    thread_count: int | None = None,
    basis: str = Method().basis,
) -> WorkerPlan:
    """Plan CPU workers, preferring workers to threads, which scale worse.

    `atom_counts` holds the atom count of each molecule, and is empty if the workload is unknown.
    """
    validate_counts(worker_count, thread_count)
    usable_mb = int(hardware.memory_mb * USABLE_MEMORY_FRACTION)
    if worker_count is None:
        target_mb = max(
            _MIN_TARGET_MEMORY_MB, estimate_memory_mb(compute_weighted_median(atom_counts), basis)
        )
        worker_count = max(1, min(hardware.core_count // (thread_count or 1), usable_mb // target_mb))
    worker_count = min(worker_count, len(atom_counts) or worker_count)
    thread_count = thread_count or max(1, hardware.core_count // worker_count)
    return WorkerPlan(
        worker_count, Resources(thread_count, max(_MIN_WORKER_MEMORY_MB, usable_mb // worker_count))
    )


def compute_weighted_median(atom_counts: Sequence[int]) -> int:
    """Return the median atom count, weighted by cost, or 0 if `atom_counts` is empty.

    Unlike the maximum, it does not let one very large molecule reduce the worker count for many small ones.
    """
    sorted_atom_counts = sorted(atom_counts)
    cumulative_costs = list(accumulate(atom_count**2.5 for atom_count in sorted_atom_counts))
    for atom_count, cumulative_cost in zip(sorted_atom_counts, cumulative_costs, strict=True):
        if cumulative_cost >= cumulative_costs[-1] / 2:
            return atom_count
    return 0
