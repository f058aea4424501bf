"""Run a Dask worker's tasks in child processes, so that the worker survives their crashes.

The worker can then report why a calculation crashed, and the loss of the worker is never due to a molecule.
"""

import pickle
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from qcflow.cluster.base import WorkerLostError
from qcflow.cluster.processes.group import ChildProcess, ProcessGroup
from qcflow.errors import CalculationError

T = TypeVar("T")


class SubprocessPool:
    """Child processes that are reused between tasks, since their imports take seconds.

    With `gpu_id`, they see only that GPU.
    """

    def __init__(self, thread_count: int, gpu_id: str | None = None) -> None:
        self._gpu_id = gpu_id
        self._process_group = ProcessGroup(thread_count)
        self._idle_children: list[ChildProcess] = []
        self._lock = threading.Lock()

    def run_task(self, function: Callable[[], T]) -> T:
        has_succeeded, result_or_error = self._call_in_child(self._acquire_child(), function)
        if has_succeeded:
            return result_or_error
        raise result_or_error

    def close(self) -> None:
        with self._lock:
            self._process_group.close()

    def _acquire_child(self) -> ChildProcess:
        with self._lock:
            self._raise_if_closed()
            while self._idle_children:
                child = self._idle_children.pop(0)
                if child.process.poll() is None:
                    return child
                self._process_group.reap_child(child)
            return self._process_group.start_child(
                ["qcflow.cluster.processes.task_server"], self._gpu_id, pipe_stdout=True
            )

    def _call_in_child(self, child: ChildProcess, function: Callable[[], object]) -> tuple[bool, Any]:
        request_pipe = child.process.stdin
        reply_pipe = child.process.stdout
        assert request_pipe and reply_pipe
        try:
            pickle.dump(function, request_pipe)
            request_pipe.flush()
            has_succeeded, result_or_error = pickle.load(reply_pipe)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            with self._lock:
                self._raise_if_closed()
                exit_status = self._process_group.reap_child(child)
            if exit_status.is_requested_stop:
                raise WorkerLostError(f"the worker {exit_status}") from None
            raise CalculationError("crash", f"the worker {exit_status}") from None
        with self._lock:
            if has_succeeded:
                self._idle_children.append(child)
            elif not self._process_group.is_closed:
                # After a CUDA error, every later call in the same process would also fail.
                self._process_group.reap_child(child)
        return has_succeeded, result_or_error

    def _raise_if_closed(self) -> None:
        if self._process_group.is_closed:
            raise WorkerLostError("the worker was shut down")
