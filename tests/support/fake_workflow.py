"""A fast fake of the DFT workflow, which injects the faults listed in FAKE_WORKFLOW_FAULTS."""

import ctypes
import errno
import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from qcflow.properties.registry import list_missing_parts
from qcflow.record import Excitations, Failure, Ion, Neutral, Record, State

ENTRY_POINT = "fake_workflow:compute_fake_record"
FAKE_GPU_PATH = str(Path(__file__).with_name("fake_gpu"))


def compute_fake_record(record_store, recipe, resources):
    record = record_store.load_record() or Record(
        smiles=record_store.smiles, computed_smiles=record_store.smiles, recipe_key=record_store.recipe_key
    )
    while missing_parts := list_missing_parts(record, recipe):
        part = missing_parts[0]
        with _get_log_path(record_store.project_directory).open("a") as log_file:
            log_file.write(f"{record_store.smiles} {part}\n")
        if resources:
            with _get_log_path(record_store.project_directory, "placements").open("a") as log_file:
                gpu_id = os.environ.get("CUDA_VISIBLE_DEVICES") if resources.device == "gpu" else None
                placement = {
                    "smiles": record_store.smiles,
                    "pid": os.getpid(),
                    "gpu": gpu_id,
                    "memory_mb": resources.memory_mb,
                    "device_memory_mb": resources.device_memory_mb,
                    "threads": resources.threads,
                }
                log_file.write(json.dumps(placement) + "\n")
        fault = json.loads(os.environ.get("FAKE_WORKFLOW_FAULTS", "{}")).get(
            f"{record_store.smiles} {part}", ""
        )
        if fault.endswith(" once"):
            fault = (
                fault.removesuffix(" once")
                if list_calls(record_store.project_directory).count(f"{record_store.smiles} {part}") == 1
                else ""
            )
        if fault.endswith(" if shared"):
            fault = fault.removesuffix(" if shared") if resources.device_memory_mb else ""
        if fault == "needs 500 steps":
            fault = "optimisation" if recipe.limits.steps < 500 else ""
        if fault == "crashes below 3 GB":
            fault = "kill" if resources.memory_mb < 3000 else ""
        if fault == "fails below 3 GB":
            fault = "memory failure" if resources.memory_mb < 3000 else ""
        if fault == "memory failure":
            record.failures[part] = Failure(cause="memory", message="too large")
        elif fault in ("scf", "optimisation"):
            record.failures[part] = Failure(cause=fault, message="no convergence")
        else:
            _inject_fault(fault, record_store, record)
            _add_fake_result(record, part)
        record_store.save_record(record)
    return record


def list_calls(project_directory):
    """Return "SMILES part" for every part that was started, in order."""
    log_path = _get_log_path(project_directory)
    return log_path.read_text().splitlines() if log_path.exists() else []


def list_placements(project_directory):
    """Return the SMILES, process id, GPU id and resources of every part that was started."""
    log_path = _get_log_path(project_directory, "placements")
    return [json.loads(line) for line in log_path.read_text().splitlines()]


def set_faults(monkeypatch, faults):
    monkeypatch.setenv("FAKE_WORKFLOW_FAULTS", json.dumps(faults))


def patch_runner_in_process(monkeypatch):
    """Make every run use the fake workflow, on a thread instead of a cluster."""
    from qcflow.cluster import local
    from qcflow.runners import runner

    monkeypatch.setattr(local, "start_local_cluster", lambda plan, preload: ThreadPoolExecutor(1))
    monkeypatch.setattr(runner, "Runner", partial(runner.Runner, entry_point=ENTRY_POINT))


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"condition still false after {timeout_seconds} s"
        time.sleep(0.05)


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return os.getpid()


def _get_log_path(project_directory, kind="calls"):
    return project_directory.with_name(f"{project_directory.name}.{kind}")


def _inject_fault(fault, record_store, record):
    match fault:
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "terminate":
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(60)
        case "hang":
            hold_gil(600)
        case "bug":
            raise ZeroDivisionError("a bug")
        case "memory":
            raise MemoryError("too large")
        case "full disk":
            with mock.patch("os.fsync", side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))):
                record_store.save_record(record)
        case "full scratch":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        case "slow":
            for step in range(8):
                time.sleep(0.2)
                record_store.save_checkpoint({"step": np.array(step)})
        case "bug at each of 3 steps":
            step = record_store.load_checkpoint().get("step", 0)
            if step < 3:
                record_store.save_checkpoint({"step": np.array(step + 1)})
                raise ZeroDivisionError("a bug")
        case "wait for another GPU":
            wait_until(lambda: _count_gpu_processes(record_store.project_directory) > 1)


def _count_gpu_processes(project_directory):
    return len({placement["pid"] for placement in list_placements(project_directory) if placement["gpu"]})


def _add_fake_result(record, part):
    from rdkit import Chem

    record.symbols = [atom.GetSymbol() for atom in Chem.AddHs(Chem.MolFromSmiles(record.smiles)).GetAtoms()]
    shift = {"hole": 0.01, "electron": 0.02}.get(part, 0.0)
    positions = [[1.1 * i, i % 2 + shift, 0.3 * (i % 3)] for i in range(len(record.symbols))]
    geometry_fields = {"positions_angstrom": positions, "max_gradient_eh_bohr": 1e-5, "steps": 3}
    if part == "neutral":
        record.neutral = Neutral(
            **geometry_fields,
            state=State(energy_eh=-100.0),
            frontier_orbitals_eh=[-0.3, -0.25, -0.05, 0.0],
            lumo_weights=[1 / len(positions)] * len(positions),
            dipole_debye=1.0,
        )
    elif part.startswith("spectrum-"):
        excitations = Excitations(energies_ev=[3.0, 4.0], oscillator_strengths=[0.5, 0.1])
        record.spectra[part.removeprefix("spectrum-")] = excitations
    else:
        record.ions[part] = Ion(
            **geometry_fields,
            state=State(energy_eh=-99.7, s_squared=0.75),
            vertical=State(energy_eh=-99.7 + shift / 2, s_squared=0.75),
            neutral=State(energy_eh=-100.0 + shift / 2),
            orbital_overlap=1.0,
        )
