"""Benchmarks on large molecules. Each time is that of a whole process, after a warm-up.

python benchmarks/large.py gradient   rubrene's energy and gradient on one core, against stock PySCF
python benchmarks/large.py resources  the same with 2 GB of memory, and with two threads
python benchmarks/large.py run        both λ of rubrene, by the default recipe
python benchmarks/large.py step       the first two gradients of a hexylthiophene hexamer (152 atoms)
"""

import argparse
import resource
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
from ase import Atoms
from harness import CORES, ProcessTimer, describe_machine

from qcflow.molecules.embed import embed_molecule
from qcflow.molecules.identity import canonicalize_smiles
from qcflow.properties.columns import build_result_columns
from qcflow.recipe import load_recipe
from qcflow.record import Record

RUBRENE = canonicalize_smiles("c1ccc(cc1)-c1c2ccccc2c(-c2ccccc2)c2c(-c3ccccc3)c3ccccc3c(-c3ccccc3)c12")
HEXAMER = canonicalize_smiles("c1c(CCCCCC)cc(s1)" + "c1c(CCCCCC)cc(s1)" * 4 + "c1c(CCCCCC)ccs1")


def time_qcflow_gradient(
    timer: ProcessTimer, atoms: Atoms, thread_count: int = 1, memory_mb: int = 6000
) -> tuple[float, np.ndarray]:
    if len(CORES) < thread_count:
        raise SystemExit(f"{thread_count} threads need {thread_count} cores")
    timer = replace(timer, cores=CORES[:thread_count])
    seconds, result = timer.time_script("one_gradient.py", atoms, thread_count, memory_mb)
    assert result is not None
    print(
        f"{thread_count} thread(s), {memory_mb} MB limit: {seconds:.1f} s, "
        f"{result['peak_mb']:.0f} MB peak, {result['energy']:.7f} Eh",
        flush=True,
    )
    return seconds, np.array(result["gradient"])


def compare_gradient_with_pyscf(timer: ProcessTimer, options: argparse.Namespace) -> None:
    atoms = embed_molecule(RUBRENE)
    qcflow_seconds, qcflow_gradient = time_qcflow_gradient(timer, atoms)
    timeout_seconds = options.stop_pyscf and options.stop_pyscf * qcflow_seconds
    seconds, stock_result = replace(timer, cores=CORES[:1]).time_script(
        "stock_pyscf.py", atoms, "gradient", timeout_seconds=timeout_seconds
    )
    outcome_text = (
        f"gradients within {np.abs(qcflow_gradient - stock_result['gradient']).max():.1e}"
        if stock_result
        else "timed out"
    )
    print(f"stock PySCF: {seconds:.0f} s, ratio {seconds / qcflow_seconds:.1f}, {outcome_text}")


def compare_resource_limits(timer: ProcessTimer, _options: argparse.Namespace) -> None:
    atoms = embed_molecule(RUBRENE)
    baseline_seconds, baseline_gradient = time_qcflow_gradient(timer, atoms)
    for thread_count, memory_mb in ((1, 2000), (2, 6000)):
        seconds, gradient = time_qcflow_gradient(timer, atoms, thread_count, memory_mb)
        max_difference = np.abs(gradient - baseline_gradient).max()
        print(f"  {baseline_seconds / seconds:.2f} times the speed, gradient within {max_difference:.0e}")


def time_rubrene_run(timer: ProcessTimer, _options: argparse.Namespace) -> None:
    record = run_and_print_cost(timer, RUBRENE, "lambda")
    columns = build_result_columns(record, load_recipe("lambda"))
    print("λh {lambda_h_ev:.4f}, λe {lambda_e_ev:.4f} eV, flags: {flags}".format(**columns))


def time_hexamer_step(timer: ProcessTimer, _options: argparse.Namespace) -> None:
    recipe = timer.work_directory / "two-gradients.toml"
    recipe.write_text("[structure]\nconformers = 1\n[limits]\nsteps = 2\n")
    print(run_and_print_cost(timer, HEXAMER, recipe).failures["neutral"].message)


def run_and_print_cost(timer: ProcessTimer, smiles: str, recipe: str | Path) -> Record:
    seconds, record = timer.time_qcflow_run(smiles, "project", recipe, may_fail=smiles == HEXAMER)
    peak_mb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e6
    gradient_count = record.provenance[-1].gradients
    print(f"{len(record.symbols)} atoms: {seconds:.0f} s, {gradient_count} gradients, {peak_mb:.0f} MB peak")
    return record


if __name__ == "__main__":
    checks = {
        "gradient": compare_gradient_with_pyscf,
        "resources": compare_resource_limits,
        "run": time_rubrene_run,
        "step": time_hexamer_step,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--stop-pyscf", type=float, metavar="N", help="time out at N times qcflow's time")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as work_directory:
        ProcessTimer(Path(work_directory)).time_qcflow_run("C=O", "warm-up", "lambda")
        checks[arguments.check](ProcessTimer(Path(work_directory)), arguments)
