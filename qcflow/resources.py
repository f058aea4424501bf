"""The hardware resources of one calculation. They affect only the rounding of its result."""

from dataclasses import dataclass
from typing import Literal

Device = Literal["cpu", "gpu"]


@dataclass(frozen=True)
class Resources:
    """The threads, memory and device available to one calculation.

    Parameters
    ----------
    threads
        The number of CPU threads.
    memory_mb
        The host memory budget in MB, from which the engines derive their block and cache sizes.
    device
        "cpu", or "gpu" to run on an NVIDIA GPU.
    device_memory_mb
        The budget of GPU memory in MB, which applies to the whole process. By default, the whole GPU.
    """

    threads: int = 1
    memory_mb: int = 4000
    device: Device = "cpu"
    device_memory_mb: int | None = None
