"""qcflow on one GPU.

python benchmarks/gpu.py throughput   molecules per hour by `--workers-per-gpu`, against stock GPU4PySCF
python benchmarks/gpu.py agreement    `qcflow run` on the GPU and on the CPU, for each kind of recipe
python benchmarks/gpu.py orientation  the energy of heavy-atom molecules in seven orientations
python benchmarks/gpu.py large        SCF and gradient of a 152-atom molecule and its ions, on both devices
"""

import argparse
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas
from gpu_throughput import GpuMonitor, compare_throughput, start_process_pool
from harness import CORES, ProcessTimer, describe_machine
from large import HEXAMER
from rdkit.Chem import rdDistGeom, rdForceFieldHelpers
from scipy.spatial.transform import Rotation

import qcflow
from qcflow.cluster.gpus import NoGpuError, find_usable_gpus
from qcflow.engines.registry import make_engine
from qcflow.molecules.bonds import get_atomic_numbers, parse_smiles_with_hydrogens
from qcflow.molecules.embed import embed_molecule
from qcflow.recipe import Recipe
from qcflow.resources import Device, Resources
from qcflow.units import BOHR_ANGSTROM, HARTREE_EV

DEVICES: tuple[Device, ...] = ("gpu", "cpu")
PERYLENE_DIIMIDE = "O=C1NC(=O)c2ccc3c4ccc5C(=O)NC(=O)c6ccc(c7ccc1c2c37)c4c56"
# The last two use stock PySCF on the CPU, where the saddle check would take most of an hour.
RECIPE_FILES = {
    "cam-b3lyp.toml": 'method = {functional = "cam-b3lyp", basis = "6-31g*"}\nspectrum = {}',
    "pbe0-def2-svp.toml": 'method = {functional = "pbe0", basis = "def2-svp", dispersion = "d3bj"}',
}
# Recipe, SMILES and the CPU run's thread count.
AGREEMENT_CASES = [
    ("lambda", "c1ccsc1", 1),
    ("lambda", "c1csc(-c2cccs2)c1", 1),
    ("lambda-stationary", "c1cc[te]c1", 1),
    ("acceptor", PERYLENE_DIIMIDE, 4),
    ("cam-b3lyp.toml", "c1ccoc1", 4),
    ("pbe0-def2-svp.toml", "c1cc[te]c1", 1),
]
COMPARED_COLUMNS = ["lambda_h_ev", "lambda_e_ev", "homo_ev", "lumo_ev", "ip_vertical_ev", "s1_ev", "sum_f"]


def run_recipe(
    work_directory: Path, recipe: str, smiles: str, device: Device, thread_count: int
) -> pandas.Series:
    """Return the table row of one `qcflow run`."""
    project_directory = tempfile.mkdtemp(dir=work_directory)
    options = ["--recipe", recipe, "--device", device, "--threads", thread_count]
    command = [sys.executable, "-m", "qcflow", "run", smiles, "-o", project_directory, *options]
    seconds, _ = ProcessTimer(work_directory).time_command(*command, may_fail=True)
    row = qcflow.results(project_directory).iloc[0]
    values = ", ".join(f"{name} {row[name]:.5f}" for name in COMPARED_COLUMNS if name in row)
    print(f"{recipe} {smiles} {device}: {row.status} in {seconds:.0f} s, {values} {row['flags']} {row.error}")
    return row


def compare_devices(work_directory: Path, _arguments: argparse.Namespace) -> None:
    """Compare the GPU's results with the CPU's. The cases run concurrently, which inflates wall times."""
    for name, settings in RECIPE_FILES.items():
        (work_directory / name).write_text(f'{settings}\nrelaxation = {{curvature = "none"}}\n')
    with ThreadPoolExecutor(len(DEVICES) * len(AGREEMENT_CASES)) as pool:
        futures = {
            (recipe, smiles): (
                pool.submit(run_recipe, work_directory, recipe, smiles, "gpu", 1),
                pool.submit(run_recipe, work_directory, recipe, smiles, "cpu", cpu_thread_count),
            )
            for recipe, smiles, cpu_thread_count in AGREEMENT_CASES
        }
    for (recipe, smiles), device_futures in futures.items():
        gpu_row, cpu_row = (future.result() for future in device_futures)
        names = [name for name in COMPARED_COLUMNS if name in gpu_row]
        differences = ", ".join(f"{name} {gpu_row[name] - cpu_row[name]:+.5f}" for name in names)
        print(f"{recipe} {smiles}, GPU minus CPU: {differences}")


def compare_orientations(_work_directory: Path, arguments: argparse.Namespace) -> None:
    for smiles in arguments.smiles or ["c1cc[te]c1", "c1cc[se]c1"]:
        atoms = embed_molecule(smiles)
        rotations = Rotation.random(7, np.random.default_rng(0))
        geometries = [rotation.apply(atoms.positions / BOHR_ANGSTROM) for rotation in rotations]
        for device in DEVICES:
            engine = make_engine(atoms.numbers, Recipe(), Resources(device=device))
            energies = np.array([engine.run_scf(positions).energy for positions in geometries])
            spread_mev = 1000 * HARTREE_EV * np.ptp(energies)
            print(f"{smiles} {device}: mean {energies.mean():.6f} Eh, spread {spread_mev:.2f} meV")


def compute_charge_states(
    atomic_numbers: np.ndarray, positions: np.ndarray, device: Device, thread_count: int
) -> list[tuple[float, np.ndarray]]:
    """Return the energy and gradient of the neutral, the cation and the anion, and print their times."""
    resources = Resources(thread_count, memory_mb=32_000, device=device)
    warm_up_atoms = embed_molecule("C=S")
    warm_up_engine = make_engine(warm_up_atoms.numbers, Recipe(), resources)
    for charge in (0, 1):
        warm_up_engine.compute_gradient(
            warm_up_engine.run_scf(warm_up_atoms.positions / BOHR_ANGSTROM, charge)
        )

    engine = make_engine(atomic_numbers, Recipe(), resources)
    neutral_scf = None
    results = []
    for charge in (0, 1, -1):
        start_time = time.perf_counter()
        guess = neutral_scf and neutral_scf.make_ion_guess(charge, neutral_scf.homo_index + (charge < 0))
        scf_result = engine.run_scf(positions, charge, guess=guess)
        scf_end_time = time.perf_counter()
        results.append((scf_result.energy, engine.compute_gradient(scf_result)))
        print(
            f"{device}, charge {charge:+d}: SCF {scf_end_time - start_time:.1f} s, "
            f"gradient {time.perf_counter() - scf_end_time:.1f} s, {scf_result.energy:.6f} Eh",
            flush=True,
        )
        neutral_scf = neutral_scf or scf_result
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{device}, {thread_count} threads: peak host memory {peak_gb:.1f} GB", flush=True)
    return results


def compare_large_molecule(_work_directory: Path, arguments: argparse.Namespace) -> None:
    # An MMFF geometry, since the xTB conformer search would take longer than the DFT.
    molecule = parse_smiles_with_hydrogens(HEXAMER)
    rdDistGeom.EmbedMolecule(molecule, randomSeed=1, useRandomCoords=True)
    rdForceFieldHelpers.MMFFOptimizeMolecule(molecule, maxIters=2000)
    atomic_numbers = get_atomic_numbers(molecule)
    positions = molecule.GetConformer().GetPositions() / BOHR_ANGSTROM
    results = {}
    with GpuMonitor() as monitor:
        for device in DEVICES:
            with start_process_pool(1, arguments.threads) as pool:
                future = pool.submit(
                    compute_charge_states, atomic_numbers, positions, device, arguments.threads
                )
                results[device] = future.result()
    print(f"peak GPU memory {monitor.peak_memory_gb:.1f} GB")
    for charge, gpu_result, cpu_result in zip((0, 1, -1), results["gpu"], results["cpu"], strict=True):
        print(
            f"charge {charge:+d}, GPU minus CPU: "
            f"energy {1000 * HARTREE_EV * (gpu_result[0] - cpu_result[0]):.2f} meV, "
            f"gradient within {np.abs(gpu_result[1] - cpu_result[1]).max():.1e} Eh/bohr"
        )


def measure_throughput(work_directory: Path, arguments: argparse.Namespace) -> None:
    for smiles in arguments.smiles or [PERYLENE_DIIMIDE]:
        compare_throughput(smiles, work_directory, arguments.workers, arguments.stock_workers)


def main() -> None:
    checks = {
        "throughput": measure_throughput,
        "agreement": compare_devices,
        "orientation": compare_orientations,
        "large": compare_large_molecule,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", nargs="?", choices=checks, default="throughput")
    parser.add_argument("--smiles", nargs="+", help="for throughput and orientation")
    parser.add_argument("--workers", nargs="*", type=int, default=[1, 4, 8, 15], help="for throughput")
    parser.add_argument("--stock-workers", nargs="*", type=int, default=[1, 4, 8], help="for throughput")
    parser.add_argument("--threads", type=int, default=len(CORES), help="for large")
    arguments = parser.parse_args()
    try:
        gpu = find_usable_gpus()[0]
    except NoGpuError as error:
        raise SystemExit(str(error)) from None
    os.environ["CUDA_VISIBLE_DEVICES"] = gpu.id
    sys.stdout.reconfigure(line_buffering=True)
    print(f"{gpu.name}; {describe_machine()}")
    with tempfile.TemporaryDirectory() as work_directory:
        checks[arguments.check](Path(work_directory), arguments)


if __name__ == "__main__":
    main()
