"""Fakes of CuPy's runtime and allocators, which count bytes without allocating them."""

import os
import weakref
from types import SimpleNamespace

DEVICE_BYTES = 40_000 * 2**20
_live_blocks = weakref.WeakSet()


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """A block of device memory, as from cudaMalloc."""

    def __init__(self, size):
        if size > _count_free_bytes():
            raise RuntimeError("cudaErrorMemoryAllocation: out of memory")
        self.size = size
        _live_blocks.add(self)


class MemoryPointer:
    pass


class MemoryPool:
    """As in CuPy, unused blocks stay allocated until freed or the limit is reached. 0 is no limit."""

    def __init__(self):
        self._blocks_by_pointer = {}
        self._limit = 0

    def malloc(self, size):
        if self._limit and self.total_bytes() + size > self._limit:
            self.free_all_blocks()
            if self.total_bytes() + size > self._limit:
                raise OutOfMemoryError(f"Out of memory allocating {size} bytes")
        pointer = MemoryPointer()
        self._blocks_by_pointer[weakref.ref(pointer)] = Memory(size)
        return pointer

    def free_all_blocks(self):
        self._blocks_by_pointer = {
            pointer: block for pointer, block in self._blocks_by_pointer.items() if pointer()
        }

    def total_bytes(self):
        return sum(block.size for block in self._blocks_by_pointer.values())

    def used_bytes(self):
        return sum(block.size for pointer, block in self._blocks_by_pointer.items() if pointer())

    def get_limit(self):
        return self._limit

    def set_limit(self, size):
        self._limit = size


default_pool = MemoryPool()
_allocator = default_pool.malloc


def get_allocator():
    return _allocator


def set_allocator(allocator):
    global _allocator
    _allocator = allocator


def _count_free_bytes():
    return DEVICE_BYTES - sum(block.size for block in _live_blocks)


runtime = SimpleNamespace(
    getDeviceCount=lambda: len(list(filter(None, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")))),
    getDeviceProperties=lambda device_index: {"name": b"FakeGPU"},
    setDevice=lambda device_index: None,
    deviceGetAttribute=lambda attribute, device_index: int(os.environ.get("FAKE_GPU_COMPUTE_MODE", 0)),
    memGetInfo=lambda: (_count_free_bytes(), DEVICE_BYTES),
)
