"""A NumPy-backed fake of the CuPy API that the GPU engine uses. Like CuPy, it rejects implicit transfers."""

import numpy as np

from cupy import cuda


class ndarray:
    def __init__(self, host_array, **tags):
        self.host_array = host_array
        self.data = cuda.get_allocator()(np.asarray(host_array).nbytes)
        vars(self).update(tags)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")


def asarray(array):
    return ndarray(np.array(array))


def asnumpy(array):
    return np.array(array.host_array if isinstance(array, ndarray) else array)


def get_default_memory_pool():
    return cuda.default_pool
