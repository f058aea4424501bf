"""The thread pool and memory buffers of the CPU backend."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from itertools import pairwise
from typing import TypeVar

import numba
import numpy as np
from pyscf import lib
from threadpoolctl import ThreadpoolController

from qcflow.resources import Resources
from qcflow.utils.scratch import open_scratch_file

Item = TypeVar("Item")
Result = TypeVar("Result")

# Numba invalidates its cache only for the edited file: after editing a kernel that other files call, delete
# __pycache__.
jit_kernel = numba.njit(
    cache=True,
    nogil=True,
    error_model="numpy",
    fastmath={"contract", "reassoc", "nsz", "arcp"},
    # Otherwise the process that compiles a kernel rounds differently from those that load it from the cache.
    forceinline=True,
)

_INTERPRETER_MB = 500
# The remaining memory is for matrices and the threads' temporary blocks.
_TENSOR_MEMORY_FRACTION = 0.7
_THREAD_MB_PER_AO = 0.35


class Workspace:
    """A thread pool and named buffers within a memory budget.

    Block sizes do not depend on `resources`, which therefore affects only the rounding of results.
    """

    def __init__(self, resources: Resources, nao: int = 1) -> None:
        available_mb = max(resources.memory_mb - _INTERPRETER_MB, 0)
        max_thread_count = int((1 - _TENSOR_MEMORY_FRACTION) * available_mb / (_THREAD_MB_PER_AO * nao))
        self._thread_count = min(resources.threads, max(max_thread_count, 2))
        self._threadpool_controller = ThreadpoolController()
        # The OpenMP thread limit is thread-local; without the initializer, libxc starts a team per thread.
        self._pool = ThreadPoolExecutor(self._thread_count, initializer=lib.num_threads, initargs=(1,))
        self._budget_bytes = _TENSOR_MEMORY_FRACTION * available_mb * 1e6
        self._buffers: dict[str, np.ndarray] = {}
        self._memory_maps: dict[str, mmap.mmap] = {}

    def limit_library_threads(self) -> AbstractContextManager:
        """Return a context that limits the thread pools of NumPy, SciPy and PySCF to one thread.

        Their threads busy-wait after a call, which delays the other pools.
        """
        return self._threadpool_controller.limit(limits=1) if self._thread_count > 1 else nullcontext()

    def map_partitions(
        self, function: Callable[[Iterable[Item]], Result], items: Sequence[Item]
    ) -> list[Result]:
        """Partition `items` round-robin among the threads, and return `function` of each partition."""
        partition_count = min(self._thread_count, len(items))
        if partition_count <= 1:
            return [function(self.iter_releasing_pages(items))]
        with self.limit_library_threads():
            return list(
                self._pool.map(
                    function,
                    [
                        self.iter_releasing_pages(items[index::partition_count])
                        for index in range(partition_count)
                    ],
                )
            )

    def map_blocks(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """Apply `function` to each item in parallel, and return the results in the order of `items`."""
        partition_results = self.map_partitions(
            lambda partition: [function(item) for item in partition], items
        )
        partition_count = len(partition_results)
        return [
            partition_results[index % partition_count][index // partition_count]
            for index in range(len(items))
        ]

    def iter_releasing_pages(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield each item, then release the resident pages of the memory-mapped scratch files."""
        for item in items:
            yield item
            for memory_map in self._memory_maps.values():
                memory_map.madvise(mmap.MADV_DONTNEED)

    def allocate(self, name: str, shape: tuple[int, ...], dtype: type) -> np.ndarray:
        """Return an uninitialised array, which reuses the buffer of the previous array with this `name`.

        Beyond the memory budget, the buffer maps an unlinked scratch file, which is freed even after a crash.
        """
        size_bytes = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if name not in self._buffers or self._buffers[name].size < size_bytes:
            self._buffers.pop(name, None)
            self._memory_maps.pop(name, None)
            capacity_bytes = size_bytes + size_bytes // 20 + 8  # 5% margin for the next geometry
            if self._count_allocated_bytes() + capacity_bytes <= self._budget_bytes:
                self._buffers[name] = np.empty(capacity_bytes, np.uint8)
            else:
                self._memory_maps[name] = _map_scratch_file(capacity_bytes)
                self._buffers[name] = np.frombuffer(self._memory_maps[name], np.uint8)
        return self._buffers[name][:size_bytes].view(dtype).reshape(shape)

    def try_allocate_cache(self, name: str, element_count: int, dtype: type) -> np.ndarray | None:
        """Allocate a buffer for recomputable values, or return None unless twice its size is available.

        The other half is reserved for tensors that cannot be recomputed on demand.
        """
        size_bytes = element_count * np.dtype(dtype).itemsize
        if self._count_allocated_bytes(excluded_name=name) + 2 * size_bytes <= self._budget_bytes:
            return self.allocate(name, (element_count,), dtype)
        self._buffers.pop(name, None)
        return None

    def _count_allocated_bytes(self, excluded_name: str = "") -> int:
        return sum(
            buffer.size
            for name, buffer in self._buffers.items()
            if name != excluded_name and name not in self._memory_maps
        )


def _map_scratch_file(size_bytes: int) -> mmap.mmap:
    with open_scratch_file(size_bytes) as file:
        # Write every block, so that a full disk raises OSError here instead of SIGBUS on access.
        block = bytes(2**20)
        for _ in range(size_bytes // len(block) + 1):
            file.write(block)
        file.flush()
        return mmap.mmap(file.fileno(), size_bytes)


def split_range(stop: int, max_length: int, start: int = 0) -> list[slice]:
    """Split `range(start, stop)` into slices of nearly equal length, at most `max_length`."""
    boundaries = np.linspace(start, stop, math.ceil((stop - start) / max_length) + 1).astype(int).tolist()
    return [slice(*bounds) for bounds in pairwise(boundaries)]
