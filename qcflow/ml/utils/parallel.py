"""Running tasks in this process or on an executor."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import TypeVar

import joblib

Task = TypeVar("Task")
Result = TypeVar("Result")

_MAX_PENDING_TASKS = 128


def map_ordered(
    function: Callable[[Task], Result],
    tasks: Iterable[Task],
    executor: Executor | None,
    max_pending_tasks: int = _MAX_PENDING_TASKS,
) -> Iterator[Result]:
    """Yield results as `Executor.map` does, submitting at most `max_pending_tasks` ahead to bound memory."""
    if executor is None:
        yield from map(function, tasks)
        return
    pending_futures: deque[Future[Result]] = deque()
    try:
        for task in tasks:
            pending_futures.append(executor.submit(function, task))
            while pending_futures and (
                len(pending_futures) >= max_pending_tasks or pending_futures[0].done()
            ):
                yield pending_futures.popleft().result()
        while pending_futures:
            yield pending_futures.popleft().result()
    finally:
        for future in pending_futures:
            future.cancel()


def get_thread_count() -> int:
    """Return the thread limit for ML libraries. By default LightGBM ignores OpenMP's limit and Slurm's."""
    limits = [os.environ.get(name, "") for name in ("OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK")]
    return min([joblib.cpu_count(), *(max(1, int(limit)) for limit in limits if limit.isdecimal())])
