"""Real DFT while workers and the controller are killed at random: `python benchmarks/faults.py`.

The records must be bit-identical to those of a fault-free run, and a killed process may lose only its current
step. A worker gets SIGKILL if it has checkpointed its molecule, and SIGTERM otherwise: qcflow classifies two
SIGKILLs in one step as that molecule running out of memory.
"""

import argparse
import hashlib
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import psutil

from qcflow.recipe import Recipe
from qcflow.record import Record
from qcflow.resources import Resources
from qcflow.store.records import RecordStore

MOLECULES = ["c1ccsc1", "c1ccoc1", "c1cc[nH]c1", "c1cscn1", "c1cocn1", "C=CC=C", "C=CC=O", "C=CC#N", "O=CC=O"]
WORKER_COUNT = 2
# Each kill is delayed by up to this many optimisation steps after a worker resumes computing.
MAX_KILL_DELAY_STEPS = 2


class Event(NamedTuple):
    pid: str
    kind: str  # "molecule", "checkpoint", or the start of an "scf" or a "gradient"
    input_digest: str


def compute_with_event_log(record_store: RecordStore, recipe: Recipe, resources: Resources) -> Record:
    """Run `compute_molecule`, and append each SCF, gradient and checkpoint to the event log."""
    # Deferred, since only the workers need PySCF.
    from qcflow.engines.base import Engine
    from qcflow.engines.pyscf_base import PyscfEngineBase
    from qcflow.workflow.molecule import compute_molecule

    run_scf = PyscfEngineBase.run_scf
    compute_gradient = Engine.compute_gradient
    save_checkpoint = RecordStore.save_checkpoint

    def log_event(kind: str, *inputs: Any) -> None:
        digest = hashlib.sha1(repr((record_store.smiles, inputs)).encode()).hexdigest()
        with record_store.project_directory.with_suffix(".events").open("a") as log_file:
            log_file.write(f"{os.getpid()} {kind} {digest}\n")

    def run_logged_scf(engine: PyscfEngineBase, positions: Any, charge: int = 0, **options: Any) -> Any:
        log_event("scf", positions.tobytes(), charge)
        return run_scf(engine, positions, charge, **options)

    def compute_logged_gradient(engine: Engine, scf_result: Any) -> Any:
        log_event("gradient", scf_result.positions.tobytes(), scf_result.charge)
        return compute_gradient(engine, scf_result)

    def save_logged_checkpoint(store: RecordStore, arrays: Any) -> None:
        save_checkpoint(store, arrays)
        log_event("checkpoint")

    log_event("molecule")
    with (
        mock.patch.object(PyscfEngineBase, "run_scf", run_logged_scf),
        mock.patch.object(Engine, "compute_gradient", compute_logged_gradient),
        mock.patch.object(RecordStore, "save_checkpoint", save_logged_checkpoint),
    ):
        return compute_molecule(record_store, recipe, resources)


def start_controller(project_directory: Path, molecules: list[str] = MOLECULES) -> subprocess.Popen[bytes]:
    # The runner reads the entry point when it is imported, so the assignment comes first.
    code = (
        "from qcflow.cluster import dispatch; "
        "dispatch.COMPUTE_MOLECULE = 'faults:compute_with_event_log'; "
        "import qcflow.__main__"
    )
    resource_options = ["--workers", str(WORKER_COUNT), "--threads", "1", "--device", "cpu"]
    command = [sys.executable, "-c", code, "run", *molecules, "-o", str(project_directory), *resource_options]
    return subprocess.Popen(
        command, cwd=Path(__file__).parent, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )


def read_events(project_directory: Path) -> list[Event]:
    path = project_directory.with_suffix(".events")
    return [Event(*line.split()) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def wait_for_busy_workers(
    controller: subprocess.Popen[bytes], project_directory: Path, killed_pids: set[int]
) -> list[psutil.Process]:
    """Wait for a worker that has started a gradient, so that kills hit calculations rather than imports."""
    while controller.poll() is None:
        events = read_events(project_directory)
        busy_pids = {int(event.pid) for event in events if event.kind == "gradient"} - killed_pids
        children = psutil.Process(controller.pid).children()
        if workers := [child for child in children if child.pid in busy_pids]:
            return workers
        time.sleep(0.1)
    raise SystemExit("the run ended before the last kill: lower --kills, or extend MOLECULES")


def kill_worker(worker: psutil.Process, project_directory: Path) -> str:
    worker.suspend()
    event_kinds = [
        event.kind
        for event in read_events(project_directory)
        if event.pid == str(worker.pid) and event.kind in ("molecule", "checkpoint")
    ]
    kill_signal = signal.SIGKILL if event_kinds[-1] == "checkpoint" else signal.SIGTERM
    worker.send_signal(kill_signal)
    with suppress(psutil.NoSuchProcess):
        worker.resume()
    return f"{kill_signal.name} to a worker"


def run_with_faults(
    project_directory: Path, kill_count: int, step_seconds: float, rng: random.Random
) -> Counter[str]:
    signal_counts: Counter[str] = Counter()
    killed_pids: set[int] = set()
    controller = start_controller(project_directory)
    try:
        while signal_counts.total() < kill_count:
            wait_for_busy_workers(controller, project_directory, killed_pids)
            time.sleep(rng.uniform(0, MAX_KILL_DELAY_STEPS * step_seconds))
            worker = rng.choice(wait_for_busy_workers(controller, project_directory, killed_pids))
            if rng.random() < 0.3:
                controller.kill()
                controller.wait()
                controller = start_controller(project_directory)  # before the old workers exit
                signal_counts["SIGKILL to the controller"] += 1
            else:
                signal_counts[kill_worker(worker, project_directory)] += 1
                killed_pids.add(worker.pid)
        controller.wait()
    finally:
        controller.kill()
    return signal_counts


def count_repeated_events(project_directory: Path, reference_directory: Path, kind: str) -> Counter[str]:
    """Count, by process ID, the events of `kind` that were repeated later."""
    required_counts = Counter(
        event.input_digest for event in read_events(reference_directory) if event.kind == kind
    )
    repeated_counts: Counter[str] = Counter()
    for event in reversed(read_events(project_directory)):
        if event.kind == kind:
            required_counts[event.input_digest] -= 1
            repeated_counts[event.pid] += required_counts[event.input_digest] < 0
    return repeated_counts


def load_serialized_records(project_directory: Path) -> dict[str, str]:
    records = (
        Record.model_validate_json(path.read_bytes())
        for path in project_directory.glob("records/*/*/[!.]*.json")
    )
    return {record.smiles: record.model_dump_json(exclude={"provenance"}) for record in records}


def main(work_directory: Path, kill_count: int, seed: int) -> None:
    reference_directory = work_directory / "fault-free"
    faulty_directory = work_directory / "faulty"
    # Newly compiled kernels round differently from those loaded from Numba's cache.
    start_controller(work_directory / "warm-up", ["O"]).wait()
    start_time = time.monotonic()
    start_controller(reference_directory).wait()
    worker_seconds = WORKER_COUNT * (time.monotonic() - start_time)
    gradient_count = sum(event.kind == "gradient" for event in read_events(reference_directory))
    step_seconds = worker_seconds / gradient_count
    signal_counts = run_with_faults(faulty_directory, kill_count, step_seconds, random.Random(seed))
    print(
        f"{kill_count} kills: {', '.join(f'{count} {name}' for name, count in signal_counts.most_common())}"
    )
    expected = load_serialized_records(reference_directory)
    actual = load_serialized_records(faulty_directory)
    identical_count = sum(actual.get(smiles) == record for smiles, record in expected.items())
    expected_table = (reference_directory / "results.csv").read_bytes()
    is_table_identical = (faulty_directory / "results.csv").read_bytes() == expected_table
    print(
        f"{identical_count} of {len(MOLECULES)} records are identical; "
        f"results.csv is identical: {is_table_identical}"
    )
    max_repeated_counts = {}
    for kind in ("gradient", "scf"):
        repeated_counts = count_repeated_events(faulty_directory, reference_directory, kind)
        required_count = sum(event.kind == kind for event in read_events(reference_directory))
        max_repeated_counts[kind] = max(repeated_counts.values())
        print(
            f"{kind}: {required_count} required, {repeated_counts.total()} repeated, "
            f"at most {max_repeated_counts[kind]} by one killed worker"
        )
    if not (identical_count == len(actual) == len(MOLECULES) and is_table_identical):
        raise SystemExit("FAILED: the results differ from those of the fault-free run")
    if max_repeated_counts["gradient"] > 1:
        raise SystemExit("FAILED: a killed worker lost more than one gradient")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--keep", type=Path, help="a new directory in which to keep both projects")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch_directory:
        main((arguments.keep or Path(scratch_directory)).absolute(), arguments.kills, arguments.seed)
