"""Confine this process's CuPy arrays and GPU4PySCF's batch sizes to a budget of device memory.

A limit on CuPy's default pool is not enough for GPU4PySCF 1.9. Its allocator bypasses that pool for arrays
over `MEMPOOL_THRESHOLD`, and its `get_avail_mem` sizes batches from `cupy.cuda.runtime.memGetInfo`.
"""

import cupy

# Importing GPU4PySCF sets the allocator and the default pool's limit, so it must precede a budget.
from gpu4pyscf.lib.cupy_helper import MEMPOOL_THRESHOLD

_BYTES_PER_MB = 2**20
# GPU4PySCF has no lower bound on some batch sizes, and asserts that others are positive.
_MIN_FREE_BYTES = 200 * _BYTES_PER_MB


class _DeviceMemoryBudget:
    """Replaces CuPy's allocator and `memGetInfo`, until `uninstall_hooks` is called."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes = limit_bytes
        self._small_pool = cupy.get_default_memory_pool()
        # Only for accounting: its unused blocks are freed before each allocation, so it cannot fragment.
        self._large_pool = cupy.cuda.MemoryPool()
        self._original_allocator = cupy.cuda.get_allocator()
        self._original_limit_bytes = self._small_pool.get_limit()
        self._original_get_memory_info = cupy.cuda.runtime.memGetInfo
        cupy.cuda.set_allocator(self._allocate_block)
        cupy.cuda.runtime.memGetInfo = self._get_memory_info

    def uninstall_hooks(self) -> None:
        cupy.cuda.set_allocator(self._original_allocator)
        cupy.cuda.runtime.memGetInfo = self._original_get_memory_info
        self._small_pool.set_limit(size=self._original_limit_bytes)
        self._large_pool.free_all_blocks()

    def _allocate_block(self, size_bytes: int) -> "cupy.cuda.MemoryPointer":
        """Allocate from either pool, or raise CuPy's OutOfMemoryError, a MemoryError.

        A RuntimeError would not do: GPU4PySCF takes it for a failed Cholesky decomposition, and continues.
        """
        self._large_pool.free_all_blocks()
        if size_bytes <= MEMPOOL_THRESHOLD:
            pool, other_pool = self._small_pool, self._large_pool
        else:
            pool, other_pool = self._large_pool, self._small_pool
            if size_bytes > self._count_unallocated_bytes():
                self._small_pool.free_all_blocks()
        # A limit of 0 would disable the limit.
        pool.set_limit(size=max(1, self._limit_bytes - other_pool.total_bytes()))
        return pool.malloc(size_bytes)

    def _get_memory_info(self) -> tuple[int, int]:
        """Return the free and total bytes, as on a device whose size is the budget."""
        self._large_pool.free_all_blocks()
        if self._count_unallocated_bytes() < self._limit_bytes // 2:
            self._small_pool.free_all_blocks()
        device_free_bytes, _ = self._original_get_memory_info()
        free_bytes = min(device_free_bytes, self._count_unallocated_bytes())
        if free_bytes < _MIN_FREE_BYTES:
            raise MemoryError(f"only {free_bytes} of {self._limit_bytes} bytes of device memory are free")
        return free_bytes, self._limit_bytes

    def _count_unallocated_bytes(self) -> int:
        return self._limit_bytes - self._small_pool.total_bytes() - self._large_pool.total_bytes()


_active_budget: _DeviceMemoryBudget | None = None


def set_device_memory_budget(budget_mb: int | None) -> None:
    """Limit this process's device memory to `budget_mb`. None restores GPU4PySCF's own behaviour."""
    global _active_budget
    if _active_budget:
        _active_budget.uninstall_hooks()
    _active_budget = None if budget_mb is None else _DeviceMemoryBudget(budget_mb * _BYTES_PER_MB)
