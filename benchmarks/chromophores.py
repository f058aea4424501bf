"""The default recipe on chromophores of 30 to 60 atoms, one core per molecule.

TABLE is a list with the column `smiles`: the 4,570 neutral molecules of 20 to 80 atoms from Joung, Han, Jeong
and Park, Sci. Data 2020, 7, 295. Sixteen are drawn at random. Tune on the set `tuning`, and report the set
`held-out`, which also has rubrene.

python benchmarks/chromophores.py compare TABLE --baseline SOURCE_DIRECTORY   beside another qcflow checkout
python benchmarks/chromophores.py profile TABLE --set tuning                  CPU time by step and by kernel
"""

import argparse
import cProfile
import json
import pstats
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import geometric_mean

import pandas
from harness import CORES, ProcessTimer, describe_machine
from large import RUBRENE

import qcflow
from qcflow.recipe import load_recipe
from qcflow.resources import Resources
from qcflow.store.records import RecordStore
from qcflow.workflow.molecule import compute_molecule

SET_SIZE = 8
# Cumulative times of these functions. Kernels are part of the steps.
STEP_FUNCTIONS = {
    "embedding": "embed_molecule",
    "neutral relaxation": "_relax_lowest_rotamer",
    "ion relaxation": "_relax_ion",
    "state search": "find_lowest_state",
    "curvature check": "find_lowest_mode",
    "lower neutral": "find_lower_neutral_energy",
}
KERNEL_FUNCTIONS = {
    "exchange": "get_k",
    "tensors and grids": "_get_tensors",
    "DF gradient": "compute_df_gradient",
    "XC functional and density": "eval_xc",
    "xTB": "_run_singlepoint",
}


def draw_molecules(table_path: Path, set_name: str) -> pandas.DataFrame:
    """Return the columns `canonical_smiles` and `atoms` of one set, smallest molecule first."""
    rows = qcflow.check(table_path)[lambda rows: rows.verdict == "accepted"]
    sample = rows[rows.atoms.between(30, 60)].sample(2 * SET_SIZE, random_state=0)
    if set_name == "tuning":
        return sample[:SET_SIZE].sort_values("atoms")
    return pandas.concat([sample[SET_SIZE:], qcflow.check(RUBRENE)]).sort_values("atoms")


def time_checkout(source_directory: Path, core: int, smiles: str) -> dict[str, float]:
    """Return the wall time, gradient count and both λ of `qcflow run` from `source_directory`."""
    with tempfile.TemporaryDirectory() as work_directory:
        timer = ProcessTimer(Path(work_directory), (core,))
        command = ["env", f"PYTHONPATH={source_directory.resolve()}", sys.executable, "-m", "qcflow"]
        seconds, _ = timer.time_command(*command, "run", smiles, "-o", "project", may_fail=True)
        project_directory = timer.work_directory / "project"
        row = pandas.read_csv(project_directory / "results.csv").iloc[0]
        [record_path] = project_directory.glob("records/*/*/*.json")
        provenance = json.loads(record_path.read_text())["provenance"]
    return {
        "seconds": seconds,
        "gradients": sum(entry["gradients"] for entry in provenance),
        "lambda_h_ev": row.lambda_h_ev,
        "lambda_e_ev": row.lambda_e_ev,
    }


def compare_with_baseline(molecules: pandas.DataFrame, baseline_directory: Path) -> None:
    source_directories = [baseline_directory, Path(qcflow.__file__).parents[1]]
    seconds_pairs = []
    print("baseline / this checkout")
    with ThreadPoolExecutor(2) as executor:
        list(executor.map(time_checkout, source_directories, CORES, ["C=O"] * 2))  # compiles the kernels
        for smiles, atom_count in zip(molecules.canonical_smiles, molecules.atoms, strict=True):
            baseline, current = executor.map(time_checkout, source_directories, CORES, [smiles] * 2)
            seconds_pairs.append((baseline["seconds"], current["seconds"]))
            cells = [f"{name} {baseline[name]:.4g} / {current[name]:.4g}" for name in baseline]
            print(f"{atom_count:.0f} atoms", *cells, smiles, sep="  ", flush=True)
    baseline_total, current_total = map(sum, zip(*seconds_pairs, strict=True))
    mean_speedup = geometric_mean(baseline / current for baseline, current in seconds_pairs)
    print(
        f"speed-up: {baseline_total / current_total:.2f} in total, {mean_speedup:.2f} in the geometric mean"
    )


def profile_molecule(smiles: str) -> pstats.Stats:
    recipe = load_recipe()
    profiler = cProfile.Profile(time.process_time)
    with tempfile.TemporaryDirectory() as project_directory:
        record_store = RecordStore(Path(project_directory), recipe.key, smiles)
        profiler.runcall(compute_molecule, record_store, recipe, Resources(threads=1, memory_mb=6000))
    return pstats.Stats(profiler)


def print_profiles(molecules: pandas.DataFrame) -> None:
    profile_molecule("C=O")  # compiles the kernels
    for smiles in molecules.canonical_smiles:
        statistics = profile_molecule(smiles)
        seconds_by_function = {
            function_name: entry[3]
            for (path, _, function_name), entry in statistics.stats.items()
            if Path(path).is_relative_to(Path(qcflow.__file__).parent)
        }
        print(f"{smiles}: {statistics.total_tt:.0f} s")
        for functions in (STEP_FUNCTIONS, KERNEL_FUNCTIONS):
            cells = [f"{label} {seconds_by_function[name]:.0f}" for label, name in functions.items()]
            print(" ", ", ".join(cells), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("check", choices=["compare", "profile"])
    parser.add_argument("table", type=Path, metavar="TABLE")
    parser.add_argument("--set", choices=["tuning", "held-out"], default="held-out", dest="set_name")
    parser.add_argument("--count", type=int, help="use only this many of the set's smallest molecules")
    parser.add_argument("--baseline", type=Path, metavar="SOURCE_DIRECTORY")
    arguments = parser.parse_args()
    if arguments.check == "compare" and (arguments.baseline is None or len(CORES) < 2):
        parser.error("compare needs --baseline and two cores")
    print(describe_machine())
    selected_molecules = draw_molecules(arguments.table, arguments.set_name)[: arguments.count]
    if arguments.check == "compare":
        compare_with_baseline(selected_molecules, arguments.baseline)
    else:
        print_profiles(selected_molecules)
