"""Shared by the DFT benchmarks: subprocesses, timed and pinned to CPU cores. Linux only."""

import json
import os
import platform
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import ase.io

from qcflow.recipe import load_recipe
from qcflow.record import Record
from qcflow.store.records import RecordStore

CORES = tuple(sorted(os.sched_getaffinity(0)))


def describe_machine() -> str:
    cpuinfo_path = Path("/proc/cpuinfo")
    model_lines = (
        [line for line in cpuinfo_path.read_text().splitlines() if "model name" in line]
        if cpuinfo_path.exists()
        else []
    )
    processor = model_lines[0].partition(": ")[2] if model_lines else platform.processor()
    openblas_coretype = os.environ.get("OPENBLAS_CORETYPE", "unset")
    return (
        f"{processor}, {len(CORES)} core(s), OPENBLAS_CORETYPE {openblas_coretype}, PySCF {version('pyscf')}"
    )


@dataclass(frozen=True)
class ProcessTimer:
    """Times subprocesses that are pinned to `cores` and run in `work_directory`."""

    work_directory: Path
    cores: tuple[int, ...] = CORES

    def time_command(
        self, *command: object, timeout_seconds: float | None = None, may_fail: bool = False
    ) -> tuple[float, str | None]:
        """Return the wall time in seconds and stdout, which is None after a timeout.

        With `may_fail`, exit code 1 is accepted too.
        """
        self.work_directory.mkdir(exist_ok=True)
        thread_variables = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(len(self.cores)))
        scratch_variables = dict.fromkeys(("PYSCF_TMPDIR", "PSI_SCRATCH"), str(self.work_directory))
        pinned_command = ["taskset", "-c", ",".join(map(str, self.cores)), *map(str, command)]
        start_time = time.perf_counter()
        try:
            process = subprocess.run(
                pinned_command,
                capture_output=True,
                text=True,
                cwd=self.work_directory,
                env=os.environ | thread_variables | scratch_variables,
                timeout=timeout_seconds,
            )
        except subprocess.TimeoutExpired as error:
            return timeout_seconds or error.timeout, None
        if process.returncode not in ((0, 1) if may_fail else (0,)):
            raise SystemExit(f"{' '.join(pinned_command)} failed:\n{process.stdout}{process.stderr[-2000:]}")
        return time.perf_counter() - start_time, process.stdout

    def time_qcflow_run(
        self, smiles: str, project_name: str, recipe: str | Path, may_fail: bool = False
    ) -> tuple[float, Record]:
        """Return the wall time of `qcflow run` in seconds, and the record. `smiles` must be canonical."""
        arguments = ["run", smiles, "-o", project_name, "--recipe", recipe]
        seconds, _ = self.time_command(sys.executable, "-m", "qcflow", *arguments, may_fail=may_fail)
        record = RecordStore(
            self.work_directory / project_name, load_recipe(recipe).key, smiles
        ).load_record()
        assert record is not None
        return seconds, record

    def time_script(
        self,
        script_name: str,
        atoms: ase.Atoms,
        *options: object,
        python: str = sys.executable,
        timeout_seconds: float | None = None,
    ) -> tuple[float, dict | None]:
        """Run a benchmark script on `atoms`. Return the wall time and its JSON output, or None on timeout."""
        self.work_directory.mkdir(exist_ok=True)
        ase.io.write(self.work_directory / "start.xyz", atoms, format="xyz")
        script_path = Path(__file__).resolve().with_name(script_name)
        seconds, output = self.time_command(
            python, script_path, "start.xyz", *options, timeout_seconds=timeout_seconds
        )
        return seconds, json.loads(output.splitlines()[-1]) if output else None
