"""Molecules per hour when several processes share one GPU. Run it as `gpu.py throughput`.

Both programs compute both λ, without a saddle check, of the same fluorinated derivatives of one molecule.
qcflow's time is that of the whole `qcflow run --workers-per-gpu N`, with its start-up and conformer search.
Stock GPU4PySCF's processes are timed after a warm-up, and start from the conformers that qcflow finds.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations
from pathlib import Path
from threading import Barrier
from typing import Any, Self

import numpy as np
import stock_pyscf
from ase import Atoms
from harness import CORES, ProcessTimer
from pyscf import gto
from rdkit import Chem

import qcflow
from qcflow.cluster.processes.group import build_child_environment
from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles

MOLECULES_PER_WORKER = 2
WARM_UP_SMILES = "N#N"
BARRIER_TIMEOUT_SECONDS = 300
# A forked process cannot use CUDA.
SPAWN_CONTEXT = multiprocessing.get_context("spawn")

Lambdas = tuple[Any, Any]  # λh and λe in eV


class GpuMonitor:
    """Samples the GPU's memory use and utilisation with nvidia-smi, every 100 ms."""

    def __enter__(self) -> Self:
        self._log_file = tempfile.TemporaryFile("w+")
        query = ["--query-gpu=memory.used,utilization.gpu", "--format=csv,noheader,nounits", "-lms", "100"]
        command = ["nvidia-smi", "-i", os.environ["CUDA_VISIBLE_DEVICES"], *query]
        self._process = subprocess.Popen(command, stdout=self._log_file)
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait()
        with self._log_file as log_file:
            log_file.seek(0)
            # The last line may be truncated.
            memory_mib, utilisation = np.loadtxt(log_file.readlines()[:-1], delimiter=",", ndmin=2).T
        self.peak_memory_gb = memory_mib.max() * 2**20 / 1e9
        self.mean_utilisation_percent = utilisation.mean()


def start_process_pool(process_count: int, thread_count: int) -> ProcessPoolExecutor:
    os.environ.update(build_child_environment(thread_count))
    return ProcessPoolExecutor(process_count, SPAWN_CONTEXT)


def list_fluorinated_derivatives(smiles: str, molecule_count: int) -> list[str]:
    """Return distinct molecules with the atom count of `smiles`, since qcflow computes duplicates once."""
    parent_mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
    hydrogen_indices = [index for _, index in parent_mol.GetSubstructMatches(Chem.MolFromSmarts("[#6][#1]"))]
    derivatives: dict[str, None] = {}
    for fluorine_count in range(len(hydrogen_indices) + 1):
        for fluorine_indices in combinations(hydrogen_indices, fluorine_count):
            mol = Chem.Mol(parent_mol)
            for index in fluorine_indices:
                mol.GetAtomWithIdx(index).SetAtomicNum(9)
            derivatives[canonicalize_smiles(Chem.MolToSmiles(Chem.RemoveHs(mol)))] = None
            if len(derivatives) == molecule_count:
                return list(derivatives)
    raise SystemExit(f"{smiles} has only {len(derivatives)} of the {molecule_count} required derivatives")


def compute_with_stock_gpu4pyscf(atoms: Atoms) -> Lambdas:
    initial_mol = gto.M(
        atom=list(zip(atoms.symbols, atoms.positions, strict=True)), basis="3-21g*", verbose=0
    )
    result = stock_pyscf.compute_lambdas(
        initial_mol, lambda mol, charge: stock_pyscf.build_mean_field(mol, charge).to_gpu()
    )
    return result["hole"], result["electron"]


def warm_up_stock_worker(barrier: Barrier, work_directory: Path) -> None:
    os.chdir(tempfile.mkdtemp(dir=work_directory))
    with Path("stderr").open("w") as log_file:  # geomeTRIC logs every step
        os.dup2(log_file.fileno(), 2)
    try:
        compute_with_stock_gpu4pyscf(embed_molecule(WARM_UP_SMILES))
    finally:
        barrier.wait(BARRIER_TIMEOUT_SECONDS)


def measure_stock_gpu4pyscf(molecules: list[str], worker_count: int, work_directory: Path) -> str:
    conformers = [embed_molecule(smiles) for smiles in molecules]
    thread_count = max(1, len(CORES) // worker_count)
    with SPAWN_CONTEXT.Manager() as manager, start_process_pool(worker_count, thread_count) as pool:
        barrier = manager.Barrier(worker_count + 1)
        for _ in range(worker_count):
            pool.submit(warm_up_stock_worker, barrier, work_directory)
        barrier.wait(BARRIER_TIMEOUT_SECONDS)
        with GpuMonitor() as monitor:
            start_time = time.perf_counter()
            futures = [pool.submit(compute_with_stock_gpu4pyscf, atoms) for atoms in conformers]
            errors = [repr(error) for future in futures if (error := future.exception())]
            seconds = time.perf_counter() - start_time
    lambdas = [future.result() for future in futures if not future.exception()]
    return format_throughput(lambdas, errors, seconds, monitor)


def measure_qcflow_run(molecules: list[str], worker_count: int, work_directory: Path) -> str:
    project_directory = tempfile.mkdtemp(dir=work_directory)
    options = ["--recipe", "lambda-stationary", "--device", "gpu", "--workers-per-gpu", worker_count]
    command = [sys.executable, "-m", "qcflow", "run", *molecules, "-o", project_directory, *options]
    with GpuMonitor() as monitor:
        seconds, _ = ProcessTimer(work_directory).time_command(*command, may_fail=True)
    table = qcflow.results(project_directory)
    is_done = table.status == "done"
    lambdas = list(zip(table.lambda_h_ev[is_done], table.lambda_e_ev[is_done], strict=True))
    return format_throughput(lambdas, list(map(str, table.error[~is_done])), seconds, monitor)


def format_throughput(lambdas: list[Lambdas], errors: list[str], seconds: float, monitor: GpuMonitor) -> str:
    """Return the throughput as text, with a line per error. Failed molecules are not counted."""
    line = (
        f"{len(lambdas)} molecules in {seconds:.1f} s, {3600 * len(lambdas) / seconds:.0f} per hour; "
        f"GPU {monitor.mean_utilisation_percent:.0f}% busy, {monitor.peak_memory_gb:.1f} GB peak"
    )
    if lambdas:
        line += f"; first molecule: λh {lambdas[0][0]:.4f}, λe {lambdas[0][1]:.4f} eV"
    return "\n  failed: ".join([line, *errors])


def compare_throughput(
    smiles: str, work_directory: Path, qcflow_worker_counts: list[int], stock_worker_counts: list[int]
) -> None:
    print(f"Derivatives of {smiles}, {MOLECULES_PER_WORKER} per worker")
    for name, measure_program, worker_counts in (
        ("qcflow", measure_qcflow_run, qcflow_worker_counts),
        ("stock GPU4PySCF", measure_stock_gpu4pyscf, stock_worker_counts),
    ):
        for worker_count in worker_counts:
            molecules = list_fluorinated_derivatives(smiles, MOLECULES_PER_WORKER * worker_count)
            print(
                f"{name}, {worker_count} workers: {measure_program(molecules, worker_count, work_directory)}"
            )
