"""The overhead of qcflow for long lists: `python benchmarks/scale.py 10000 100000`.

Each list goes through the real reader, scheduler, worker and store. Only the DFT is replaced, by a
function that saves one synthetic record of 30 atoms.
"""

import argparse
import itertools
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

from qcflow.recipe import Recipe
from qcflow.record import Ion, Neutral, Record, State
from qcflow.resources import Resources
from qcflow.store.records import RecordStore

SYNTHETIC_ATOM_COUNT = 30
REPEAT_UNITS = (
    "c1ccc(cc1)",
    "c1ccc(s1)",
    "c1ccc(o1)",
    "c1ccc([nH]1)",
    "c1ccc(nc1)",
    "C=C",
    "C#C",
    "C(=O)",
    "O",
    "C",
)


def generate_chain_smiles(molecule_count: int) -> list[str]:
    """Return `molecule_count` oligomers. The F and Cl end groups keep a chain distinct from its reverse."""
    all_smiles = (
        f"F{''.join(units)}Cl"
        for length in (5, 6)
        for units in itertools.product(REPEAT_UNITS, repeat=length)
    )
    return list(itertools.islice(all_smiles, molecule_count))


def compute_synthetic_record(record_store: RecordStore, recipe: Recipe, resources: Resources) -> Record:
    return save_synthetic_record(record_store, recipe, ["C"] * SYNTHETIC_ATOM_COUNT)


def save_synthetic_record(record_store: RecordStore, recipe: Recipe, symbols: list[str]) -> Record:
    positions = [[index / 7, index / 11, index / 13] for index in range(len(symbols))]
    ion = Ion(
        positions_angstrom=positions,
        max_gradient_eh_bohr=1e-5,
        steps=5,
        state=State(energy_eh=-99.7),
        vertical=State(energy_eh=-99.69),
        neutral=State(energy_eh=-99.99),
        orbital_overlap=1.0,
    )
    record = Record(
        smiles=record_store.smiles,
        computed_smiles=record_store.smiles,
        recipe_key=record_store.recipe_key,
        symbols=symbols,
        neutral=Neutral(
            positions_angstrom=positions,
            max_gradient_eh_bohr=1e-5,
            steps=5,
            state=State(energy_eh=-100.0),
            frontier_orbitals_eh=[-0.3, -0.25, -0.05, 0.0],
            lumo_weights=[1 / len(symbols)] * len(symbols),
            dipole_debye=1.0,
        ),
        ions=dict.fromkeys(recipe.carriers, ion),
    )
    record_store.save_record(record)
    return record


def get_cpu_seconds(who: int) -> float:
    usage = resource.getrusage(who)
    return usage.ru_utime + usage.ru_stime


def time_run(work_directory: Path, molecule_count: int, worker_count: int) -> tuple[float, float, float]:
    """Return the wall seconds, the CPU seconds of all processes, and the controller's peak memory in MB."""
    # Deferred, since the workers import this module and need none of these.
    from qcflow.cluster.local import LocalProvider
    from qcflow.runners.molecule_input import MoleculeList
    from qcflow.runners.runner import Runner

    start_time = time.monotonic()
    runner = Runner(
        LocalProvider(worker_count, 1, "cpu"), quiet=True, entry_point="scale:compute_synthetic_record"
    )
    run_result = runner.run_molecules(
        MoleculeList(work_directory / "list.smi"), work_directory / "project", "lambda"
    )
    wall_seconds = time.monotonic() - start_time
    status_counts = run_result.results.compute_status().status_counts
    if status_counts != [("done", "", molecule_count)]:
        raise SystemExit(f"not every molecule is done: {status_counts}")
    cpu_seconds = get_cpu_seconds(resource.RUSAGE_SELF) + get_cpu_seconds(resource.RUSAGE_CHILDREN)
    return wall_seconds, cpu_seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def time_command(*arguments: str | Path) -> str:
    start_time = time.monotonic()
    initial_cpu_seconds = get_cpu_seconds(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "qcflow", *arguments], check=True, capture_output=True)
    cpu_seconds = get_cpu_seconds(resource.RUSAGE_CHILDREN) - initial_cpu_seconds
    return f"{time.monotonic() - start_time:.2f} s wall, {cpu_seconds:.2f} s CPU"


def measure_overhead(work_directory: Path, molecule_count: int, worker_count: int) -> None:
    (work_directory / "list.smi").write_text("\n".join(generate_chain_smiles(molecule_count)))
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        wall_seconds, cpu_seconds, peak_mb = executor.submit(
            time_run, work_directory, molecule_count, worker_count
        ).result()
    print(
        f"{molecule_count:,} molecules: {1000 * wall_seconds / molecule_count:.1f} ms wall and "
        f"{1000 * cpu_seconds / molecule_count:.1f} ms CPU each, {peak_mb:.0f} MB in the controller\n"
        f"  status: {time_command('status', work_directory / 'project')}",
        flush=True,
    )
    (work_directory / "project" / "results.csv").unlink()
    completed_smiles = (work_directory / "list.smi").read_text().partition("\n")[0]
    timing = time_command("run", completed_smiles, "-o", work_directory / "project")
    print(f"  a new run that rewrites results.csv: {timing}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="*", default=[10_000, 100_000])
    parser.add_argument("--workers", type=int, default=1)
    options = parser.parse_args()
    for molecule_count in options.counts:
        with tempfile.TemporaryDirectory() as scratch_directory:
            measure_overhead(Path(scratch_directory), molecule_count, options.workers)
