"""The allocator that GPU4PySCF installs at import, and the function from which it sizes its batches."""

import cupy

MEMPOOL_THRESHOLD = 100 * 2**20


def get_avail_mem(exclude_memory_pool=False):
    pool = cupy.get_default_memory_pool()
    cached_bytes = 0 if exclude_memory_pool else pool.total_bytes() - pool.used_bytes()
    return cupy.cuda.runtime.memGetInfo()[0] + cached_bytes


def _allocate_block(size):
    return cupy.cuda.Memory(size) if size > MEMPOOL_THRESHOLD else cupy.get_default_memory_pool().malloc(size)


cupy.cuda.set_allocator(_allocate_block)
