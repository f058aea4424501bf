"""A group of child processes, each with a thread limit, a scratch directory and optionally a GPU.

No child outlives the parent. The children are plain subprocesses: Dask's nannies would start later, and
through multiprocessing, which reruns the caller's script unless it has a `__main__` guard.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from qcflow.cluster.processes.watchdog import TIMEOUT_HOURS_VARIABLE
from qcflow.utils.scratch import create_scratch_directory

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_MAX_LAST_LINE_BYTES = 600


@dataclass(frozen=True)
class ExitStatus:
    exit_code: int  # negative for a signal
    last_output: str

    @property
    def is_requested_stop(self) -> bool:
        """Whether the process received a termination request, which does not count against its task."""
        return -self.exit_code in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

    def __str__(self) -> str:
        if self.exit_code == -signal.SIGKILL:
            return "was killed, perhaps for lack of memory"
        if self.exit_code == -signal.SIGALRM:
            return f"hung and timed out; if it was only slow, increase {TIMEOUT_HOURS_VARIABLE}"
        if self.exit_code < 0:
            description = f"crashed with signal {-self.exit_code} ({signal.strsignal(-self.exit_code)})"
        else:
            description = f"exited with code {self.exit_code}"
        return f"{description}: {self.last_output}" if self.last_output else description


@dataclass(frozen=True)
class ChildProcess:
    process: subprocess.Popen[bytes]
    scratch_directory: Path


class ProcessGroup:
    """Not thread-safe: the caller must hold a lock."""

    def __init__(self, thread_count: int) -> None:
        self.scratch_directory = create_scratch_directory()
        self.children: list[ChildProcess] = []
        self.is_closed = False
        self._environment = build_child_environment(thread_count)
        # In a separate process group, the children do not receive Ctrl-C: the parent handles it.
        self._reaper_process = subprocess.Popen(
            [sys.executable, "-I", "-S", Path(__file__).with_name("reaper.py"), self.scratch_directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )

    def start_child(
        self, arguments: Sequence[str], gpu_id: str | None = None, *, pipe_stdout: bool = False
    ) -> ChildProcess:
        """Run `python -m` with `arguments`. Stdin is a pipe, and so is stdout if `pipe_stdout`."""
        scratch_directory = Path(tempfile.mkdtemp(prefix="worker-", dir=self.scratch_directory))
        child_variables = {"TMPDIR": str(scratch_directory), "PYSCF_TMPDIR": str(scratch_directory)}
        if gpu_id is not None:
            child_variables["CUDA_VISIBLE_DEVICES"] = gpu_id
        with (scratch_directory / "output").open("wb") as output_file:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", *arguments],
                env=self._environment | child_variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if pipe_stdout else output_file,
                stderr=output_file,
                process_group=self._reaper_process.pid,
            )
        self.children.append(ChildProcess(process, scratch_directory))
        return self.children[-1]

    def reap_child(self, child: ChildProcess) -> ExitStatus:
        self.children.remove(child)
        _close_pipes_and_wait(child.process)
        exit_status = ExitStatus(child.process.returncode, read_last_line(child.scratch_directory / "output"))
        shutil.rmtree(child.scratch_directory, ignore_errors=True)
        return exit_status

    def close(self) -> None:
        """Kill all children immediately. Their progress is already saved on disk."""
        if self.is_closed:
            return
        self.is_closed = True
        # The reaper has not been waited for, so its pid cannot have been reused for another group.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._reaper_process.pid, signal.SIGKILL)
        for process in (*(child.process for child in self.children), self._reaper_process):
            process.kill()
            _close_pipes_and_wait(process)
        shutil.rmtree(self.scratch_directory, ignore_errors=True)


def build_child_environment(thread_count: int) -> dict[str, str]:
    # Children must be able to import every module that the parent can.
    python_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
    return os.environ | dict.fromkeys(_THREAD_VARIABLES, str(thread_count)) | {"PYTHONPATH": python_path}


def read_last_line(path: Path) -> str:
    try:
        with path.open("rb") as output_file:
            output_file.seek(max(0, path.stat().st_size - _MAX_LAST_LINE_BYTES))
            return output_file.read().decode(errors="replace").strip().rpartition("\n")[2]
    except FileNotFoundError:
        return ""


def _close_pipes_and_wait(process: subprocess.Popen[bytes]) -> None:
    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(BrokenPipeError):
            pipe.close()
    process.wait()
